"""How a program finds its pieces. With `absent(Pieces)` it has one, which its place in the grid names."""

from typing import NamedTuple

import triton
import triton.language as tl

from sfi_compile.kernels.pieces import Pieces


class Piece(NamedTuple):
    index: tl.tensor  # of its head, among all rows' heads
    number: tl.tensor  # among that head's pieces
    count: tl.tensor  # of those
    first: tl.tensor  # of those, among all heads' pieces


@triton.jit
def my_turns(pieces: Pieces, H: tl.constexpr) -> tl.tuple:
    """As a range's arguments."""
    if pieces.table is None:
        return 0, 1, 1
    else:
        return tl.program_id(0), tl.load(pieces.total) * H, tl.num_programs(0)


@triton.jit
def piece_at(pieces: Pieces, turn: tl.tensor, H: tl.constexpr) -> Piece:
    if pieces.table is None:
        index = tl.program_id(1).to(tl.int64)
        return Piece(index, tl.program_id(0), tl.num_programs(0), index * tl.num_programs(0))
    else:
        entry = pieces.table + turn // H * 4
        row, before, count = tl.load(entry), tl.load(entry + 1) * H, tl.load(entry + 2)
        head, number = (turn - before) // count, (turn - before) % count
        return Piece((row * H + head).to(tl.int64), number, count, (turn - number).to(tl.int64))
