"""Where the sketch is in vLLM's pages: after K and V, which keep their layout. So a scan's reads are adjacent."""

import torch
from torch import Tensor

from sfi_compile.kernels.common.view import KVView, Sketch
from sfi_compile.kernels.sampled import padded_size, sketch_parts
from sfi_compile.kernels.sampled.constants import BITS


def sketch_bytes(head_size: int, dtype: torch.dtype) -> int:
    """The bytes of a position and head. They follow the head's size, so that one layer's pages divide another's."""
    size = padded_size(head_size)
    return size * BITS // 8 + max(2, size // 64) * dtype.itemsize


def without_sketch(pages: Tensor, head_size: int) -> Tensor:
    """The pages [blocks, H, P, 2 · D], as dense attention takes them, from the wider tensor that vLLM allocated."""
    heads, width = pages.shape[1], 2 * head_size
    return pages.as_strided((*pages.shape[:3], width), (pages.stride(0), width, heads * width, 1))


def view_of(cache: Tensor, read: torch.dtype, stored: torch.dtype, has_sketch: bool) -> KVView:
    """A view that still lacks its page table. If it `has_sketch`, `cache` is from `without_sketch`."""
    blocks, heads, page, width = cache.shape
    keys, values = cache.view(stored).chunk(2, -1)
    start, parts = heads * page * width * cache.itemsize, []
    for count, dtype in sketch_parts(width // 2, read) if has_sketch else ():
        typed = cache.view(dtype)
        strides, offset = (typed.stride(0), page * count, count, 1), typed.storage_offset() + start // dtype.itemsize
        parts.append(typed.as_strided((blocks, heads, page, count), strides, offset))
        start += heads * page * count * dtype.itemsize
    return KVView(keys, values, sketch=Sketch(parts[0], parts[1], parts[2]) if parts else None)
