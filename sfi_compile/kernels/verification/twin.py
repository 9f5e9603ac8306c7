import torch
from torch import Tensor

from sfi_compile.kernels.attention import Attention, empty_output
from sfi_compile.kernels.attention.twin import by_group, capped
from sfi_compile.kernels.step import Step
from sfi_compile.kernels.view.twin import read_rows


def verify(attention: Attention, step: Step) -> Tensor:
    """Takes no bias. What a token past a row's `queries` gets is finite, and means nothing."""
    batch, output = step.batch, empty_output(attention.query, attention.view.values.shape[3]).zero_()
    assert batch.queries is not None
    for row, (length, count) in enumerate(zip(batch.lengths.tolist(), batch.queries.tolist(), strict=True)):
        if not length:
            continue
        keys, values = read_rows(attention.view, slice(row, row + 1), batch.positions_of(row, slice(0, length)))
        query = by_group(attention, attention.query[row, None, :, :count]).float() * attention.scale
        logits = capped(attention, query.flatten(2, 3) @ keys.mT).view(-1, count, length)
        is_later = torch.ones(count, count, dtype=torch.bool, device=keys.device).triu(1)
        logits[..., length - count :].masked_fill_(is_later, -torch.inf)
        if batch.oldest is not None:
            logits.masked_fill_(torch.arange(length, device=keys.device) < batch.oldest[row, :count, None], -torch.inf)
        if attention.sink_logits is not None:
            logits = torch.cat([logits, attention.sink_logits[row, :, None, None].float().expand(-1, count, 1)], -1)
        weights = logits.softmax(-1)[..., :length].reshape(*keys.shape[:2], -1, length)
        output[row, :, :count] = (weights @ values).view(-1, count, values.shape[3])
    return output
