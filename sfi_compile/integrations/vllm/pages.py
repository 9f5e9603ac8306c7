"""What vLLM's pages hold: K and V in their own layout and then the sketch, or the sketch and then the other codes.

Either way, a scan's reads are adjacent.
"""

import torch
from torch import Tensor

from sfi_compile.kernels.common.step import round_up
from sfi_compile.kernels.common.view import KVView, Sketch
from sfi_compile.kernels.low_bit import code_parts, coded_bytes, coded_view
from sfi_compile.kernels.sampled import padded_size, sketch_parts
from sfi_compile.kernels.sampled.constants import BITS


def sketch_bytes(head_size: int, dtype: torch.dtype) -> int:
    """The bytes of a position and head. They follow the head's size, so that one layer's pages divide another's."""
    size = padded_size(head_size)
    return size * BITS // 8 + max(2, size // 64) * dtype.itemsize


def without_sketch(pages: Tensor, head_size: int) -> Tensor:
    """The pages [blocks, H, P, 2 · D], as dense attention takes them, from the wider tensor that vLLM allocated."""
    (blocks, heads, page, _), width = pages.shape, 2 * head_size
    strides = (page * width, width) if pages.stride(1) > pages.stride(2) else (width, heads * width)
    return pages.as_strided((blocks, heads, page, width), (pages.stride(0), *strides, 1))


def view_of(cache: Tensor, read: torch.dtype, stored: torch.dtype, balance: Tensor | None) -> KVView:
    """A view with no page table yet. With a `balance` it has a sketch, and `cache` is from `without_sketch`."""
    keys, values = cache.view(stored).chunk(2, -1)
    if balance is None:
        return KVView(keys, values)
    codes, scales, centres = _parts(cache, cache[0].nbytes, sketch_parts(keys.shape[3], read))
    return KVView(keys, values, sketch=Sketch(codes, scales, centres, balance[None]))


def low_bit_bytes(head_size: int, key_bits: int, dtype: torch.dtype) -> int:
    """The bytes of a position and head, in whole elements."""
    return round_up(coded_bytes(head_size, head_size, key_bits, dtype), dtype.itemsize)


def low_bit_view(cache: Tensor, edges: Tensor, balance: Tensor, key_bits: int) -> KVView:
    parts = _parts(cache, 0, code_parts(edges.shape[-1], edges.shape[-1], key_bits, edges.dtype))
    return coded_view(parts, edges.unbind(), balance, key_bits)


def _parts(cache: Tensor, start: int, forms: list[tuple[int, torch.dtype]]) -> list[Tensor]:
    """Tensors of those forms, one after another from byte `start` of each page."""
    (blocks, heads, page, _), parts = cache.shape, []
    firsts = cache.as_strided((blocks, 8), (cache.stride(0), 1))  # which any dtype can view
    for count, dtype in forms:
        typed = firsts.view(dtype)
        strides, offset = (typed.stride(0), page * count, count, 1), typed.storage_offset() + start // dtype.itemsize
        parts.append(typed.as_strided((blocks, heads, page, count), strides, offset))
        start += heads * page * count * dtype.itemsize
    return parts
