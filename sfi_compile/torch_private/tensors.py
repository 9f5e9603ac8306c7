"""Questions about real tensors, and attention that also returns its log-sums."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sfi_compile.torch_private.names import private


def have_addresses(values: Sequence[Any], addresses: list[int | None], indices: list[int]) -> bool:
    """Whether each of `indices` names a tensor in `values` at its address. Only torch's CUDA builds have this."""
    return private("torch._C:_tensors_data_ptrs_at_indices_equal")(list(values), addresses, indices)


def times_written(tensor: Tensor) -> int | None:
    """The count of writes to the tensor and its views, or None for one made in inference mode, which has none."""
    return None if tensor.is_inference() else tensor._version


def inner_tensors(tensor: Any) -> list[Tensor]:
    """The tensors that hold the data of a subclass, such as a quantised weight. A plain tensor has none."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return [getattr(tensor, name) for name in names]


def plain_tensors(tensor: Tensor) -> list[Tensor]:
    """All plain tensors that hold any of a tensor's data."""
    if parts := inner_tensors(tensor):
        return [each for part in parts for each in plain_tensors(part)]
    if tensor.layout != torch.strided:
        return plain_tensors(tensor.to_dense())
    return [tensor] if tensor.numel() and not tensor.is_meta else []


def bytes_of(tensor: Tensor) -> int:
    return sum(map(bytes_of, inner_tensors(tensor))) or tensor.nbytes


def subclass_settings(tensor: Any) -> Any:
    """All that a tensor subclass holds beside its data."""
    return tensor.__tensor_flatten__()


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    private("torch._dynamo:maybe_mark_dynamic")(tensor, dim)


def cudnn_attention_with_log_sums(
    query: Tensor, keys: Tensor, values: Tensor, is_causal: bool, scale: float | None
) -> tuple[Tensor, Tensor] | None:
    """As below, with grouped queries, where cuDNN is the fastest. It takes a while to plan each new shape."""
    if query.is_cpu or torch.cuda.get_device_capability(query.device) < (9, 0):
        return None
    cuda = torch.backends.cuda
    if not cuda.can_use_cudnn_attention(cuda.SDPAParams(query, keys, values, None, 0.0, is_causal, True)):
        return None
    run = private("torch:ops.aten._scaled_dot_product_cudnn_attention")
    output, log_sums, *_ = run(query, keys, values, None, True, is_causal=is_causal, scale=scale)
    return output, log_sums.flatten(2)


def fused_attention_with_log_sums(
    query: Tensor, keys: Tensor, values: Tensor, is_causal: bool, scale: float | None, mask: Tensor | None
) -> tuple[Tensor, Tensor] | None:
    """SDPA, and each query's log-sum-exp [B, H, T]. None if none of torch's kernels takes the operands."""
    cuda, operands = torch.backends.cuda, (query, keys, values)

    def attention(kernel: str, *more: Any, **named: Any) -> tuple[Tensor, Tensor]:
        run = private(f"torch:ops.aten._scaled_dot_product_{kernel}")
        output, log_sums, *_ = run(*operands, *more, is_causal=is_causal, scale=scale, **named)
        # Some kernels pad the log-sums, or give them a last axis.
        return output, log_sums.flatten(2)[:, :, : query.shape[2]]

    if query.is_cpu:
        return attention("flash_attention_for_cpu", attn_mask=mask)
    mask = None if mask is None else mask.expand(*query.shape[:2], -1, -1)
    parameters = cuda.SDPAParams(*operands, mask, 0.0, is_causal, False)
    if mask is None and cuda.can_use_flash_attention(parameters):
        return attention("flash_attention")
    return attention("efficient_attention", mask, True) if cuda.can_use_efficient_attention(parameters) else None
