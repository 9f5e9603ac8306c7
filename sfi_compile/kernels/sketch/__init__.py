"""The sketch of K, and a step's queries in the form that scans it. docs/method.md has the formulas.

Keys are sketched a block of `BLOCK` ranks at a time, less a *centre*: the mean of the block before, or the first
block's own. So a block's sketch depends on no later block, and rows that share a prefix agree on it. Each position
stores its share of the centre. That has the keys' dtype, and a scale has float32's range, so any K fits.

A key is padded to `padded_size` and rotated. Byte i of its codes holds elements i, i + W, ..., from the low bits up.
Their levels count from 0, but for the highest, which is signed. So a mask alone gives any of them, times a power of 2.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from sfi_compile.kernels.step import BLOCK, Shape, next_power_of_2, round_up
from sfi_compile.kernels.view import Sketch

# By bits: the width of a level, in root mean squares, that is best for normal values.
LEVEL_WIDTHS = {2: 0.996, 4: 0.335}
QUERY_LEVELS = 32  # a root mean square, so that int8 holds all but 4 of them
# Exact logits that estimate a softmax's denominator, in parts of one size: anchors, then evenly spread candidates.
PROBE_PARTS, PROBES_A_PART, MOST_SINK_PROBES = 4, 64, 4
SPREAD_FLOOR = 1e-15
LEAST_RUN = 16  # blocks that one program sketches and weighs
# Each step checks one key of every block against its hash. This stride visits all, and any span of them soon.
CHECK_STRIDE = 79
HASH_MIXER = 0x2C1B3C6D


class Aim(NamedTuple):
    """Scratch, for one layer at a time. An estimated logit is scale · (unit · codes·query + shift) + offset."""

    query: Tensor  # [B, H, G, padded size], int8, rotated
    terms: Tensor  # [B, H, 2 + PROBE_PARTS, G]: unit, shift, and each part's log-sum
    offsets: Tensor  # [H, N / BLOCK, G]: the logit of each block's centre
    weights: Tensor  # [H, N], by rank: what the scan leaves for the draw, as the upper halves of float32 values
    scanned: Tensor  # [B, H]: how many of those are ready, where launches overlap
    reads: Tensor  # [1], int64: the count of positions read, from which the draw takes those that it spares
    rotation: Tensor  # [padded size, padded size], of ±1
    blocks: int  # N / BLOCK
    capacity: int

    @classmethod
    def allocate(cls, shape: Shape, reads: Tensor) -> "Aim":
        size, blocks, by_head = padded_size(shape.head_size), shape.scratch // BLOCK, (shape.slots, shape.heads)
        return cls(
            query=torch.zeros(*by_head, shape.group, size, dtype=torch.int8, device=shape.device),
            terms=shape.empty(*by_head, 2 + PROBE_PARTS, shape.group),
            offsets=shape.empty(shape.heads, blocks, shape.group),
            weights=torch.zeros(shape.heads, shape.scratch, dtype=torch.int16, device=shape.device),
            scanned=torch.zeros(by_head, dtype=torch.int32, device=shape.device),
            reads=reads,
            rotation=_rotation(size).to(shape.device, non_blocking=True),
            blocks=blocks,
            capacity=shape.capacity,
        )


def padded_size(head_size: int) -> int:
    return max(64, next_power_of_2(head_size))


def longest_run(size: int) -> int:
    """For keys of this padded size."""
    return max(LEAST_RUN, 16384 // size)


def sketch_parts(head_size: int, bits: int, dtype: torch.dtype) -> list[tuple[int, torch.dtype]]:
    """A position's elements in each tensor of a `Sketch`, for keys that are read in `dtype`."""
    size = padded_size(head_size)
    return [(size * bits // 8, torch.int8), (1, torch.int16), (max(1, size // BLOCK), dtype)]


def empty_sketch(shape: Shape, bits: int, blocks: int, positions: int, is_checked: bool) -> Sketch:
    """For one layer."""
    parts, layout = sketch_parts(shape.head_size, bits, shape.dtype), (blocks, shape.heads, round_up(positions, 16))
    codes, scales, centres = (torch.empty(*layout, count, dtype=dtype, device=shape.device) for count, dtype in parts)
    return Sketch(codes, scales, centres, hashes=torch.empty_like(scales) if is_checked else None)


def position_bytes(shape: Shape, bits: int) -> tuple[int, int]:
    """A position's bytes that a scan reads, and its bytes of K and V."""
    size = padded_size(shape.head_size)
    scanned = size * bits // 8 + 2 + shape.dtype.itemsize * size // BLOCK if bits else 0
    return scanned, (shape.head_size + shape.value_size) * (shape.stored or shape.dtype).itemsize


@functools.cache
def _rotation(size: int) -> Tensor:
    """A Hadamard matrix whose rows have signs that look random, and are the same in every process."""
    rows = [[(-1) ** ((row & column).bit_count() + pow(7, row, 1009)) for column in range(size)] for row in range(size)]
    return torch.tensor(rows, dtype=torch.float16, device="cpu")
