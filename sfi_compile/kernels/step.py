"""What kernels know of a step: its rows, their slots' state, and scratch.

Shapes: L layers, B rows, S slots, H KV heads, G query heads a KV head, W tokens a row, D and E the sizes of a key and a
value, and N positions of scratch, which all rows share.

A *rank* counts a row's valid positions from 0, so it skips padding. Kernels work in ranks and turn one into a position
only to reach K and V. That way they never read a masked or unwritten position, and need no mask.
"""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from sfi_compile.config import Config
from sfi_compile.kernels.draw import STRATUM, draws_for
from sfi_compile.kernels.view import KVView

if TYPE_CHECKING:
    from sfi_compile.kernels.pieces import Deal
    from sfi_compile.kernels.sketch import Aim

BLOCK = 128  # positions; a row's part of the scratch is a whole number of these
CHUNK = 2048  # candidates that one of the Selector's programs covers
PAPER_SUMS = 5  # of f, r, f·f, f·r and r·r
_INT32_SAFE = 2**29
# A scan pays if it spares this many candidates for each selected one, or this many in all.
_SPARED_EACH, _SPARED_IN_ALL = 2, 4096


class Batch(NamedTuple):
    """The rows of one step, in any order. Each tensor is [B], and int32 but for the tokens."""

    slots: Tensor  # where the row's state is; no two rows with a length may share one
    lengths: Tensor  # valid positions, this step's included. With 0, the row reads nothing and leaves its slot alone.
    tokens: Tensor | None  # fed in this step, if the trigger is to see them
    is_new: Tensor  # the slot's state is not this row's
    queries: Tensor | None = None  # how many of a row's W tokens are real, if W is above 1
    firsts: Tensor | None = None  # the first valid position, if not 0; -1 for a row with holes
    positions: Tensor | None = None  # [B, width]: rank → position, filled for the rows with holes
    width: int = 0
    oldest: Tensor | None = None  # [B, W]: the first rank that each token sees, if W is above 1 and that is not 0

    def positions_of(self, row: int, ranks: slice | Tensor) -> slice | Tensor:
        """For the twins. It is a slice where possible, since that copies nothing."""
        first = 0 if self.firsts is None else int(self.firsts[row])
        if self.positions is not None and first < 0:
            return self.positions[row, ranks]
        return slice(first + ranks.start, first + ranks.stop) if isinstance(ranks, slice) else first + ranks

    def positions_in(self, rows: Tensor, ranks: Tensor) -> Tensor:
        """The same for `rows` [n, 1]."""
        if self.firsts is None:
            return ranks
        firsts = self.firsts[rows]
        if self.positions is None or (firsts >= 0).all():
            return firsts + ranks
        return torch.where(firsts < 0, self.positions[rows, ranks], firsts + ranks)


@dataclass(frozen=True)
class Shape:
    layers: int
    slots: int
    heads: int
    group: int
    head_size: int
    value_size: int
    capacity: int  # no row is longer; see `capacity_for`
    scratch: int  # N: no step's rows are longer together, each rounded up to `BLOCK`
    dtype: torch.dtype  # of K and V once they are read
    device: torch.device
    stored: torch.dtype | None = None  # of K and V in the cache, if it is another
    is_ragged: bool = False  # a step may have many rows that are far shorter than the capacity

    def empty(self, *size: int) -> Tensor:
        return torch.empty(size, dtype=torch.float32, device=self.device)

    def by_head(self, *size: int, dtype: torch.dtype = torch.int32) -> Tensor:
        """Zeros [L, S, H, ...]. Spare slots align each layer, or Triton would compile a kernel for each alignment."""
        return torch.zeros(self.layers, round_up(self.slots, 4), self.heads, *size, dtype=dtype, device=self.device)


@dataclass(frozen=True)
class Policy:
    """The part of a Config that kernels need, clamped so that 32-bit sums cannot overflow."""

    sink: int
    recent: int
    selected: int
    tolerance: float
    max_interval: int
    min_interval: int
    far_limit: float | None  # at most one of the two guards is on
    drift_limit: float | None
    fire_on_boundary: bool  # otherwise on the first token after one
    is_dense: bool
    bits: int  # of the sketch that slow steps scan; 0 if they read the keys
    samples: bool  # otherwise top-K
    reuses: bool  # otherwise every step is slow

    @property
    def most_kept(self) -> int:
        return self.sink + self.selected

    def kept_before(self, recent_starts: Tensor) -> Tensor:
        """For the twins: how many ranks heads keep. A sample exceeds `selected` if it has more strata."""
        least = -(-recent_starts // STRATUM) * (self.samples and self.selected > 0)
        return recent_starts.minimum(self.sink + least.clamp(min=self.selected))

    @property
    def budget(self) -> int:
        return self.most_kept + self.recent

    @property
    def most_read_whole(self) -> int:
        """A row up to this length leaves nothing out."""
        return self.budget + (min(_SPARED_EACH * self.selected, _SPARED_IN_ALL) if self.bits else 0)

    def scans_within(self, capacity: int) -> bool:
        return self.bits > 0 and capacity > self.most_read_whole

    @property
    def draws_in_scan(self) -> bool:
        """A sample for one step needs no evidence and no Selector."""
        return self.samples and not self.reuses

    @classmethod
    def of(cls, config: Config) -> "Policy":
        counts = (config.sink, config.recent, config.selected, config.max_interval, config.min_interval)
        sink, recent, selected, max_interval, min_interval = (min(count, _INT32_SAFE) for count in counts)
        is_dense = max_interval == 1
        guard = config.guard if config.reuse and not is_dense else None
        bits = config.sketch_bits if config.scan == "sketch" and not is_dense else 0
        return cls(
            sink=sink,
            recent=max(recent, BLOCK) if bits else recent,  # only whole blocks are sketched
            selected=selected,
            tolerance=config.tolerance,
            max_interval=max_interval if config.reuse else 1,
            min_interval=min_interval,
            far_limit=None if isinstance(guard, str) else guard,
            drift_limit=config.drift_limit if isinstance(guard, str) else None,
            fire_on_boundary=config.trigger == "boundary",
            is_dense=is_dense,
            bits=bits,
            samples=config.selection == "sample" and not is_dense,
            reuses=config.reuse,
        )


class Heads(NamedTuple):
    """Each head's state, by slot. Shapes are one layer's; all layers together have a leading L."""

    steps: Tensor  # [S, H]: earlier steps of this sequence
    boundary: Tensor  # [S, H]: the state of the boundary table
    forced: Tensor  # [S, H]: a head goes slow wherever this is set
    age: Tensor  # [S, H]
    recent_start: Tensor  # [S, H]: the first recent rank. Up to `most_kept`, the head leaves nothing out.
    sketched: Tensor  # [S, H]: so many blocks of ranks have their sketch
    kept: Tensor  # [S, H, width]: the ranks of sink, then those of selected
    boosts: Tensor | None  # [S, H, width], for a sample: added to the logits of those
    far: Tensor  # [S, H, G]: the share of the softmax on selected, at the last slow step
    anchor: Tensor  # [S, H, G, D]: the query of the last slow step
    usual_drift: Tensor  # [S, H, G]
    miss: Tensor  # [S, H, G]
    miss_count: Tensor  # [S, H, G]: the weight of what `miss` has averaged
    width: int

    @classmethod
    def allocate(cls, shape: Shape, policy: Policy) -> "Heads":
        most = policy.sink + draws_for(shape.capacity, policy.selected)
        width = round_up(1 if policy.is_dense else min(max(most, 1), shape.capacity), 16)
        counts = [shape.by_head() for _ in range(6)]
        # Layers share a selection's memory if it serves one step alone.
        keeping = shape if policy.reuses else replace(shape, layers=1)
        kept = keeping.by_head(width).copy_(torch.arange(width, device=shape.device))
        boosts = keeping.by_head(width, dtype=torch.float32) if policy.samples else None
        far, usual_drift, miss, miss_count = (keeping.by_head(shape.group, dtype=torch.float32) for _ in range(4))
        anchor = keeping.by_head(shape.group, shape.head_size, dtype=torch.float32)
        return cls._make((*counts, kept, boosts, far, anchor, usual_drift, miss, miss_count, width))

    def layer(self, index: int) -> "Heads":
        return Heads._make(each[index % len(each)] if isinstance(each, Tensor) else each for each in self)


class Evidence(NamedTuple):
    """What a slow step leaves for the Selector, by rank."""

    logits: Tensor  # [H, G, N]; float32, since some models' logits are too large for 16 bits to rank
    log_sums: Tensor  # [B, H, G]
    key_norms: Tensor | None  # [H, N], for selectors other than look-ahead
    sink_logits: Tensor | None  # [B, H, G], for the far guard; -inf where the layer has none
    size: int  # N

    @classmethod
    def allocate(cls, shape: Shape, key_norms: bool, sink_logits: bool) -> "Evidence":
        by_query = (shape.slots, shape.heads, shape.group)
        return cls(
            logits=shape.empty(shape.heads, shape.group, shape.scratch),
            log_sums=shape.empty(*by_query),
            key_norms=shape.empty(shape.heads, shape.scratch) if key_norms else None,
            sink_logits=shape.empty(*by_query) if sink_logits else None,
            size=shape.scratch,
        )


class Ranking(NamedTuple):
    """The Selector's scratch, by candidate."""

    scores: Tensor  # [H, N]
    terms: Tensor  # [H, 2, N]: what one scoring kernel hands to the next, then top-K's shortlist
    totals: Tensor  # [B, H, G + PAPER_SUMS, chunks]
    capacity: int

    @classmethod
    def allocate(cls, shape: Shape) -> "Ranking":
        # A power of two, and the same for all usual lengths, so that another length compiles no kernel.
        chunks = max(128, next_power_of_2(math.ceil(shape.capacity / CHUNK)))
        totals = shape.empty(shape.slots, shape.heads, shape.group + PAPER_SUMS, chunks)
        return cls(
            shape.empty(shape.heads, shape.scratch), shape.empty(shape.heads, 2, shape.scratch), totals, shape.capacity
        )


@dataclass(frozen=True)
class Step:
    """One layer's, or for the schedule all layers', with a leading L in `heads` and `slow`."""

    batch: Batch
    policy: Policy
    heads: Heads
    slow: Tensor  # [B, H]: this step reads all of K and V, or of the sketch
    offsets: Tensor  # [B]: the block at which a row's part of the scratch starts
    packed: KVView | None = None  # copies of the kept positions, with a row for each slot
    weighed: "Aim | None" = None  # a scan has left weights there, and attention is to draw by them
    deal: "Deal | None" = None  # of a ragged batch

    def candidates(self, row: int) -> slice:
        """For the twins: their ranks. Sink ends where they start, and recent starts where they stop."""
        recent_start = max(int(self.batch.lengths[row]) - self.policy.recent, 0)
        return slice(min(self.policy.sink, recent_start), recent_start)

    def part_of(self, scratch: Tensor, row: int) -> Tensor:
        start = int(self.offsets[row]) * BLOCK
        return scratch[..., start : start + int(self.batch.lengths[row])]


def capacity_for(length: int) -> int:
    """Rounded up to whole chunks, or to one short chunk."""
    return max(BLOCK, next_power_of_2(length)) if length <= CHUNK else round_up(length, CHUNK)


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()
