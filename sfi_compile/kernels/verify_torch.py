"""Dense causal attention for a few query tokens a row, which also leaves each one's evidence for the Selector."""

import torch
from torch import Tensor

from sfi_compile.kernels.verification import FIRST_LANDMARKS, LANDMARKS, LEAST_LOG_MASS, STEPS_PER_NAT, Verification


def verify(inputs: Verification) -> Tensor:
    """Returns [B, H, W, G, E]. What a padding query gets is finite, and means nothing."""
    query = inputs.query.unflatten(1, (inputs.keys.shape[1], -1)).transpose(2, 3)
    output = query.new_zeros(*query.shape[:4], inputs.values.shape[3])
    for row, (start, end) in enumerate(zip(inputs.starts.tolist(), inputs.ends.tolist(), strict=True)):
        if not end:
            continue
        count, keys = end - start, inputs.keys[row, :, :end].float()
        queries = query[row, :, :count].float() * inputs.scale
        logits = (queries.flatten(1, 2) @ keys.mT).unflatten(1, (count, -1))
        is_later = torch.ones(count, count, dtype=torch.bool, device=keys.device).triu(1)
        logits[..., start:].masked_fill_(is_later[:, None], -torch.inf)
        weights = logits.softmax(-1).flatten(1, 2)
        output[row, :, :count] = (weights @ inputs.values[row, :, :end].float()).unflatten(1, (count, -1))
        if inputs.masses is not None:
            inputs.masses[row, :, :count, :end] = _masses(logits)
        if inputs.key_norms is not None:
            inputs.key_norms[row, :, :end] = keys.norm(dim=-1)
    return output


def _masses(logits: Tensor) -> Tensor:
    newest = max(logits.shape[-1] - LANDMARKS, 0) + FIRST_LANDMARKS
    log_sums = torch.cat([logits[..., :FIRST_LANDMARKS], logits[..., newest:]], -1).logsumexp(-1, keepdim=True)
    log_mass = (logits - log_sums).exp_().sum(2).log_()
    return ((log_mass - LEAST_LOG_MASS) * STEPS_PER_NAT).clamp_(0, 255).to(torch.uint8)
