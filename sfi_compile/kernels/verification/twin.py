import torch
from torch import Tensor

from sfi_compile.kernels.attention import Attention, empty_output
from sfi_compile.kernels.attention.twin import with_sink_logits, with_terms
from sfi_compile.kernels.step import Step
from sfi_compile.kernels.view.twin import read


def verify(attention: Attention, step: Step) -> Tensor:
    """Takes no bias. What a token past a row's `queries` gets is finite, and means nothing."""
    batch, output = step.batch, empty_output(attention.query, attention.view.values.shape[3]).zero_()
    assert batch.queries is not None
    queries, outputs = (each.unflatten(1, (-1, attention.group)).transpose(2, 3) for each in (attention.query, output))
    for row, (length, count) in enumerate(zip(batch.lengths.tolist(), batch.queries.tolist(), strict=True)):
        # Head by head, so that a CPU's cache holds the logits.
        for head in range(queries.shape[1] if length else 0):
            keys, values = read(attention.view, row, head, batch.positions_of(row, slice(0, length)))
            logits = (queries[row, head, :count].float() * attention.scale).contiguous() @ keys.T
            logits = with_terms(attention, row, head, logits)
            is_later = torch.ones(count, count, dtype=torch.bool, device=keys.device).triu(1)
            logits[..., length - count :].masked_fill_(is_later[:, None], -torch.inf)
            if batch.oldest is not None:
                is_older = torch.arange(length, device=keys.device) < batch.oldest[row, :count, None, None]
                logits.masked_fill_(is_older, -torch.inf)
            weights = with_sink_logits(attention, row, head, logits).softmax(-1)[..., :length]
            outputs[row, head, :count] = weights @ values
    return output
