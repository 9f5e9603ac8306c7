"""A selector of your own, for the paper's method: `options={"preset": "paper", "selector": attention_and_key_norm}`.

To see what it costs in quality, run this from the clone:

PYTHONPATH=. sfi eval MODEL --preset paper --selector examples.own_selector:attention_and_key_norm
"""

import torch

import sfi_compile


def attention_and_key_norm(step: sfi_compile.SlowStep) -> torch.Tensor:
    """Prefers positions that the group attends to now, and those with short keys."""
    attention = step.logits.log_softmax(-1).logsumexp(2)
    return attention - 0.1 * step.key_norms
