"""One program lists one row's pieces. The more work the step has, the larger they are."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import pieces as constants
from sfi_compile.kernels.draw import STRATUM
from sfi_compile.kernels.draw.kernel import strata_count
from sfi_compile.kernels.pieces import Pieces
from sfi_compile.kernels.sketch import LEAST_RUN, PROBE_PARTS, longest_run, padded_size
from sfi_compile.kernels.step import BLOCK, Batch, Shape, Step

_BLOCK = tl.constexpr(BLOCK)
_FIXED_AIMS, _LEAST_RUN = tl.constexpr(PROBE_PARTS + 1), tl.constexpr(LEAST_RUN)
_LEAST_SCANNED, _MOST_SCANNED = tl.constexpr(4), tl.constexpr(STRATUM // BLOCK)  # blocks a piece
_LEAST_READ = tl.constexpr(64)  # positions a piece


class _Plan(NamedTuple):
    sketched: Tensor
    rows: int
    recent: int
    selected: int
    most_read_whole: int
    scratch_blocks: int
    # For one head of each row.
    AIM_PIECES: tl.constexpr
    SCAN_PIECES: tl.constexpr
    WHOLE_PIECES: tl.constexpr
    EXACT_PIECES: tl.constexpr
    LONGEST_RUN: tl.constexpr
    BLOCK_ROWS: tl.constexpr
    H: tl.constexpr


@triton.jit
def _list(pieces: Pieces, counts: tl.tensor) -> None:
    """`counts` has each row's."""
    row, rows = tl.program_id(0), tl.arange(0, counts.shape[0])
    first, count = tl.sum(tl.where(rows < row, counts, 0)), tl.sum(tl.where(rows == row, counts, 0))
    tl.store(pieces.total, tl.sum(counts), row == 0)
    for start in range(0, count, 128):
        numbers = start + tl.arange(0, 128)
        entries = pieces.table + (first + numbers) * 4
        tl.store(entries, row, numbers < count)
        tl.store(entries + 1, first, numbers < count)
        tl.store(entries + 2, count, numbers < count)


@triton.jit
def _deal(batch: Batch, aim: Pieces, scan: Pieces, attend: Pieces, plan: _Plan) -> None:
    rows = tl.arange(0, plan.BLOCK_ROWS)
    exists = rows < plan.rows
    lengths, continues = tl.load(batch.lengths + rows, exists, 0), tl.load(batch.is_new + rows, exists, 1) == 0
    scans = continues & (lengths > plan.most_read_whole) & (tl.cumsum(tl.cdiv(lengths, _BLOCK)) <= plan.scratch_blocks)
    stops = tl.where(scans, lengths - plan.recent, 0)
    blocks = tl.cdiv(stops, _BLOCK)

    spare = tl.maximum(tl.sum(tl.where(scans, -_FIXED_AIMS - 1, 0)) + plan.AIM_PIECES, 1)
    run = tl.minimum(tl.maximum(tl.cdiv(tl.sum(blocks), spare), _LEAST_RUN), plan.LONGEST_RUN)
    # Sketching a block takes far longer than weighing it. The first head of the first layer stands for all.
    sketched = tl.load(plan.sketched + tl.load(batch.slots + rows, scans, 0) * plan.H, scans, 0)
    _list(aim, tl.where(scans, tl.cdiv(blocks, tl.where(blocks > sketched + 1, _LEAST_RUN, run)) + _FIXED_AIMS, 0))

    chunk = tl.minimum(tl.maximum(tl.cdiv(tl.sum(blocks), plan.SCAN_PIECES), _LEAST_SCANNED), _MOST_SCANNED)
    _list(scan, tl.cdiv(blocks, chunk))

    # An empty row still gets a piece, so that some program writes its result.
    read = tl.maximum(tl.cdiv(tl.sum(tl.where(scans, 0, lengths).to(tl.int64)), plan.WHOLE_PIECES), _LEAST_READ)
    whole = tl.maximum(tl.cdiv(lengths, read.to(tl.int32)), exists.to(tl.int32))
    _list(attend, tl.where(scans, strata_count(stops, plan.selected) + plan.EXACT_PIECES, whole))


def deal(step: Step, shape: Shape) -> None:
    assert step.deal is not None
    policy, rows = step.policy, len(step.batch.slots)
    wanted = (
        max(each // shape.heads, 1) for each in (constants.AIM_PIECES, constants.SCAN_PIECES, constants.WHOLE_PIECES)
    )
    sizes = (
        constants.exact_pieces(policy),
        longest_run(padded_size(shape.head_size)),
        triton.next_power_of_2(shape.slots),
    )
    limits = rows, policy.recent, policy.selected, policy.most_read_whole, shape.scratch // BLOCK
    plan = _Plan._make((step.heads.sketched, *limits, *map(tl.constexpr, (*wanted, *sizes, shape.heads))))
    _deal[(rows,)](step.batch, step.deal.aim, step.deal.scan, step.deal.attend, plan)
