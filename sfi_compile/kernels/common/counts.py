"""The last kernel of a step, which adds it to the first six of `runtime.counters.Counts`."""

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.common.step import Step


@triton.jit(do_not_specialize=["rows", "heads", "recent"])
def _count_step(
    lengths: tl.tensor,
    slow: tl.tensor,
    reads: tl.tensor,
    counters: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    recent: tl.tensor,
    SCANNED_BYTES: tl.constexpr,
    KV_BYTES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    row = tl.arange(0, BLOCK_ROWS)
    length = tl.load(lengths + row, row < rows, 0).to(tl.int64)
    read = tl.load(reads + row, row < rows, 0).to(tl.int64)
    is_slow = tl.load(slow + row, row < rows, 0) != 0
    running = tl.where(length > 0, heads, 0).to(tl.int64)
    scanned = tl.where(is_slow, 0, (length - recent) * running * SCANNED_BYTES // KV_BYTES)
    counts = (running, tl.where(is_slow, running, 0), read * heads, length * heads, scanned)
    tl.atomic_add(counters, tl.minimum(tl.max(length), 1), sem="relaxed")
    for which in tl.static_range(5):
        tl.atomic_add(counters + 1 + which, tl.sum(counts[which]), sem="relaxed")


def count_step(step: Step, counters: Tensor, scanned_bytes: int = 0, kv_bytes: int = 1) -> None:
    shape = step.shape
    _count_step[(1,)](
        step.batch.lengths, step.slow, step.reads, counters, len(step.reads), shape.layers * shape.heads,
        step.budget.recent, SCANNED_BYTES=scanned_bytes, KV_BYTES=kv_bytes,
        BLOCK_ROWS=max(32, triton.next_power_of_2(shape.slots)),
    )  # fmt: skip
