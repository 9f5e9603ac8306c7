"""Where the sketch is in vLLM's pages: after K and V, which keep their layout. So a scan's reads are adjacent."""

import torch
from torch import Tensor

from sfi_compile.kernels.sketch import padded_size, sketch_parts
from sfi_compile.kernels.view import KVView, Sketch


def sketch_bytes(head_size: int, bits: int, dtype: torch.dtype) -> int:
    """For a position and head. It is in proportion to the head's size, so that one layer's pages divide another's."""
    size = padded_size(head_size)
    return size * bits // 8 + max(2, size // 64) * dtype.itemsize


def without_sketch(pages: Tensor, head_size: int) -> Tensor:
    """[blocks, H, P, 2 · D], as dense attention takes it, from the wider tensor that vLLM allocated."""
    heads, width = pages.shape[1], 2 * head_size
    return pages.as_strided((*pages.shape[:3], width), (pages.stride(0), width, heads * width, 1))


def view_of(cache: Tensor, read: torch.dtype, stored: torch.dtype, bits: int) -> KVView:
    """`cache` is from `without_sketch`, unless `bits` is 0. The view still lacks its page table."""
    blocks, heads, page, width = cache.shape
    keys, values = cache.view(stored).chunk(2, -1)
    start, parts = heads * page * width * cache.itemsize, []
    for count, dtype in sketch_parts(width // 2, bits, read) if bits else ():
        typed = cache.view(dtype)
        strides, offset = (typed.stride(0), page * count, count, 1), typed.storage_offset() + start // dtype.itemsize
        parts.append(typed.as_strided((blocks, heads, page, count), strides, offset))
        start += heads * page * count * dtype.itemsize
    return KVView(keys, values, sketch=Sketch(parts[0], parts[1], parts[2]) if parts else None)
