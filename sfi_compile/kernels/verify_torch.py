"""Dense causal attention for a few query tokens a row, which also leaves each one's evidence for the Selector."""

import torch
from torch import Tensor

from sfi_compile.kernels.verification import (
    FIRST_LANDMARKS,
    LANDMARKS,
    LEAST_LOG_MASS,
    LEAST_ON_LANDMARKS,
    STEPS_PER_NAT,
    Verification,
)


def verify(inputs: Verification) -> Tensor:
    """Returns [B, H, W, G, E]. What a padding query gets is finite, and means nothing."""
    query = inputs.query.unflatten(1, (inputs.keys.shape[1], -1)).transpose(2, 3)
    output = query.new_zeros(*query.shape[:4], inputs.values.shape[3])
    for row, (start, end) in enumerate(zip(inputs.starts.tolist(), inputs.ends.tolist(), strict=True)):
        count = end - start
        # Head by head, so that a CPU's cache holds the logits.
        for head in range(query.shape[1] if end else 0):
            keys = inputs.keys[row, head, :end].float()
            logits = (query[row, head, :count].float() * inputs.scale).contiguous() @ keys.T
            is_later = torch.ones(count, count, dtype=torch.bool, device=keys.device).triu(1)
            logits[..., start:].masked_fill_(is_later[:, None], -torch.inf)
            weights = logits.softmax(-1)
            output[row, head, :count] = weights @ inputs.values[row, head, :end].float()
            if inputs.masses is not None:
                inputs.masses[row, head, :count, :end] = _masses(weights)
            if inputs.key_norms is not None:
                inputs.key_norms[row, head, :end] = keys.norm(dim=-1)
    return output


def _masses(weights: Tensor) -> Tensor:
    """[W, T] from the softmax's weights [W, G, T]."""
    newest = max(weights.shape[-1] - LANDMARKS, 0) + FIRST_LANDMARKS
    on_landmarks = weights[..., :FIRST_LANDMARKS].sum(-1) + weights[..., newest:].sum(-1)
    mass = (on_landmarks.clamp(min=LEAST_ON_LANDMARKS).reciprocal()[:, None] @ weights)[:, 0]
    return mass.log_().sub_(LEAST_LOG_MASS).mul_(STEPS_PER_NAT).clamp_(0, 255).to(torch.uint8)
