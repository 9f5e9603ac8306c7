import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels.linear import SQUARED_COLUMNS


def project(
    hidden: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    gated: bool,
    squares: Tensor | None = None,
    epsilon: float = 0,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    upcoming: Tensor | None = None,
    scales: list[Tensor] | None = None,
) -> list[Tensor]:
    """The products of `hidden` [..., K] with each weight [N, K]. `biases` is empty, or has one for each.

    If `gated`, the one result is silu(first) * second. `upcoming` is only a hint: the weight that is read next.

    With `scales`, each [N, 1], the weights are int8 or FP8 codes that these multiply.

    An RMS norm between two calls is split over them. With `residual`, the first returns its result plus that, the sum
    times `norm_weight`, and partial sums of the sum's squares. The second takes those two as `hidden` and `squares`.
    """
    if scales is not None:
        weights = [(codes.float() * scale).to(hidden.dtype) for codes, scale in zip(weights, scales, strict=True)]
    hidden = normed(hidden, squares, epsilon)
    results = [F.linear(hidden, weight, biases[index] if biases else None) for index, weight in enumerate(weights)]
    if residual is not None:
        return with_residual(results[0], residual, norm_weight)
    return [result.contiguous() for result in ([F.silu(results[0]) * results[1]] if gated else results)]


def normed(hidden: Tensor, squares: Tensor | None, epsilon: float) -> Tensor:
    if squares is None:
        return hidden
    return (hidden * (squares.sum(-1, keepdim=True) / hidden.shape[-1] + epsilon).rsqrt()).to(hidden.dtype)


def with_residual(result: Tensor, residual: Tensor | None, norm_weight: Tensor | None) -> list[Tensor]:
    if residual is None or norm_weight is None:
        return [result]
    total = (result + residual).contiguous()
    return [total, total * norm_weight, total.float().square().unflatten(-1, (-1, SQUARED_COLUMNS)).sum(-1)]
