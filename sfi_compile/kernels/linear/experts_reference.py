import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels.linear.project_reference import normed, with_residual


def experts(
    hidden: Tensor,
    gate_up: Tensor,
    down: Tensor,
    shares: Tensor,
    chosen: Tensor | None,
    top_k: int,
    normalises: bool = False,
    squares: Tensor | None = None,
    epsilon: float = 0,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    upcoming: Tensor | None = None,
) -> list[Tensor]:
    """The sum of each token's `chosen` [T, top_k] experts' results for `hidden` [..., K], times their `shares`.

    An expert gates by the halves of `gate_up` [experts, 2 N, K], and narrows by `down` [experts, K, N].

    Without `chosen`, `shares` are the router's 16-bit logits [..., experts]. The `top_k` of their softmax are then the
    shares, divided by their sum if it `normalises`. The other arguments are as in `project`.
    """
    if chosen is None:
        logits = shares.reshape(-1, len(down)).float()
        chosen = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]
        shares = logits.gather(1, chosen).softmax(1) if normalises else logits.softmax(1).gather(1, chosen)
    inputs = normed(hidden, squares, epsilon).reshape(-1, 1, hidden.shape[-1], 1)
    gate, up = (gate_up[chosen] @ inputs).chunk(2, dim=2)
    results = (down[chosen] @ (F.silu(gate) * up))[..., 0] * shares[..., None]
    return with_residual(results.sum(1).to(hidden.dtype).view(hidden.shape), residual, norm_weight)
