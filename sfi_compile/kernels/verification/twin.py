import torch
from torch import Tensor

from sfi_compile.kernels.attention import Attention, empty_output
from sfi_compile.kernels.attention.twin import with_sink_logits, with_terms
from sfi_compile.kernels.step import Step
from sfi_compile.kernels.verification import (
    FIRST_LANDMARKS,
    LANDMARKS,
    LEAST_LOG_MASS,
    LEAST_ON_LANDMARKS,
    STEPS_PER_NAT,
    Masses,
)
from sfi_compile.kernels.view.twin import read


def verify(attention: Attention, step: Step, masses: Masses | None) -> Tensor:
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
            if masses is not None:
                step.part_of(masses.data[head, :count], row).copy_(_masses(weights))
                if masses.key_norms is not None:
                    step.part_of(masses.key_norms[head], row).copy_(keys.norm(dim=-1))
    return output


def _masses(weights: Tensor) -> Tensor:
    """[W, T] from the softmax's weights [W, G, T]."""
    newest = max(weights.shape[-1] - LANDMARKS, 0) + FIRST_LANDMARKS
    on_landmarks = weights[..., :FIRST_LANDMARKS].sum(-1) + weights[..., newest:].sum(-1)
    mass = (on_landmarks.clamp(min=LEAST_ON_LANDMARKS).reciprocal()[:, None] @ weights)[:, 0]
    return mass.log_().sub_(LEAST_LOG_MASS).mul_(STEPS_PER_NAT).clamp_(0, 255)
