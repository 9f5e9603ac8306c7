"""Linear layers of a decode step that share their input."""

import torch.nn.functional as F
from torch import Tensor


def project(
    hidden: Tensor, weights: list[Tensor], biases: list[Tensor], gated: bool, upcoming: Tensor | None
) -> list[Tensor]:
    """`hidden` is [..., K] and each weight [N, K]. `biases` is empty, or has one for each weight.

    If `gated`, the one result is silu(first) * second. `upcoming` is a hint: the weight that is read next.
    """
    results = [F.linear(hidden, weight, biases[index] if biases else None) for index, weight in enumerate(weights)]
    return [F.silu(results[0]) * results[1]] if gated else results
