"""The low-bit cache: K and V as rotated codes, whose keys' top two bits are the sketch. docs/method.md defines it.

A vector is padded to `padded_size`, and falls into four quarters of W elements. Its codes are stored as planes:

- W bytes of top bits, laid out as a sketch's are
- 2 · W bytes of the next four bits. Byte i has elements i and i + W, and byte W + i has i + 2 · W and i + 3 · W.
- for a key of 8 bits, W bytes of the last two, with elements i, i + W, ... from the low bits up

A position's *line* has the key's four-bit plane, the value's, the value's top bits, and any last bits of the key.

Every position has codes. A row's *edges*, which are its sink and its newest positions, are also kept as they came.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sfi_compile.kernels.common.view import Codes, KVView, Sketch
from sfi_compile.kernels.sampled import padded_size, rotation_for, sketch_parts

KEY_BITS = {"k6v6": 6, "k8v6": 8}  # by `cache_dtype`
VALUE_BITS = 6
SINK, NEWEST = 4, 16  # positions of the edges
WIDEST_HEAD = 256


def code_parts(head_size: int, value_size: int, key_bits: int, dtype: torch.dtype) -> list[tuple[int, torch.dtype]]:
    """A position's elements in the sketch's three tensors, the lines and the scales."""
    line = (padded_size(head_size) * (key_bits - 2) + padded_size(value_size) * VALUE_BITS) // 8
    return [*sketch_parts(head_size, dtype), (line, torch.int8), (1, torch.int32)]


def coded_bytes(head_size: int, value_size: int, key_bits: int, dtype: torch.dtype) -> int:
    return sum(count * each.itemsize for count, each in code_parts(head_size, value_size, key_bits, dtype))


def coded_view(parts: Sequence[Tensor], edges: Sequence[Tensor], balance: Tensor, key_bits: int) -> KVView:
    """A view with no page table yet, of tensors as in `code_parts`."""
    sketch, codes = Sketch(parts[0], parts[1], parts[2], balance[None]), Codes(parts[3], parts[4], key_bits)
    return KVView(edges[0], edges[1], sketch=sketch, codes=codes)


@functools.cache
def signs_for(device: torch.device) -> Tensor:
    """The signs of the rotation's rows."""
    return rotation_for(WIDEST_HEAD, device)[:, 0].float()


def top_level(bits: int) -> float:
    """The highest level. A code's is u · (1 + u²), where u runs from -1 in steps of 2 ** (1 - bits)."""
    highest = 1 - 2.0 ** (1 - bits)
    return highest * (1 + highest**2)
