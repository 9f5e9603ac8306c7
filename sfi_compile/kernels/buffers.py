"""The tensors that kernels read and write.

Shapes: L layers, B rows, H KV heads, G query heads per KV head, T cache positions, D head size, E V's head size.

A *rank* counts a row's valid positions from 0, so it skips padding. Kernels work in ranks and turn one into a
position only to load K and V. That way they never read a masked or unwritten slot, and need no mask.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sfi_compile.config import Config

PROBES = 8  # keys per row that are compared to see that the cache still holds the same sequence
CHUNK = 2048  # candidates that one scoring program covers
_PROGRAMS_PER_SM = 3  # of the attention kernel
PROJECTED_ROWS = 16  # the most of a one-token step that go to the projection kernel
SQUARED_COLUMNS = 16  # that one partial sum of an RMS norm covers
PAPER_SUMS = 5  # of f, r, f·f, f·r and r·r
_INT32_SAFE = 2**29
MASKED_BIAS = -1e8  # float32 keeps nothing of a logit that this is added to
LOWEST_LOGIT = -1e30  # of a position that only some heads may see; -inf would turn a running maximum into NaN


@dataclass(frozen=True)
class Shape:
    layers: int
    rows: int
    heads: int
    group: int
    head_size: int
    value_size: int
    capacity: int  # at least T; see capacity_for
    dtype: torch.dtype
    device: torch.device


def masked_from(dtype: torch.dtype) -> float:
    """The largest value of a float mask that masks."""
    return max(torch.finfo(dtype).min, MASKED_BIAS)


def capacity_for(length: int) -> int:
    """Round up, so that kernels can store whole tiles and whole chunks."""
    if length <= CHUNK:
        return max(128, 1 << (length - 1).bit_length())
    return math.ceil(length / CHUNK) * CHUNK


def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def padded_chunks(chunks: int) -> int:
    """A power of two, and the same for all usual lengths, so that another length compiles no kernel."""
    return max(128, 1 << (chunks - 1).bit_length())


@dataclass(frozen=True)
class Policy:
    """The part of a Config that kernels need, clamped so that 32-bit sums cannot overflow."""

    sink: int
    recent: int
    selected: int
    max_interval: int
    min_interval: int
    far_limit: float | None  # at most one of the two guards is on
    drift_limit: float | None
    fire_on_boundary: bool  # otherwise on the first token after one

    @property
    def budget(self) -> int:
        return self.sink + self.selected + self.recent

    @classmethod
    def of(cls, config: Config) -> "Policy":
        counts = (config.sink, config.recent, config.selected, config.max_interval, config.min_interval)
        sink, recent, selected, max_interval, min_interval = (min(count, _INT32_SAFE) for count in counts)
        far, drift = (None, config.drift_limit) if isinstance(config.guard, str) else (config.guard, None)
        return cls(sink, recent, selected, max_interval, min_interval, far, drift, config.trigger == "boundary")


@dataclass(frozen=True)
class Attention:
    """One layer's inputs."""

    query: Tensor  # [B, H * G, 1, D], of K's and V's dtype or a wider one
    keys: Tensor  # [B, H, T, D]
    values: Tensor  # [B, H, T, E]
    bias: Tensor | None  # [B, 1 or H * G, T], added to the logits after the cap
    scale: float
    cap: float | None  # a logit x becomes cap * tanh(x / cap)
    sink_logits: Tensor | None  # [B, H * G]: one more term of each softmax, with no value
    fits_budget: bool  # no row is longer than the budget
    upcoming: Tensor | None = None  # only a hint: the weight that is read next


@dataclass(frozen=True)
class BoundaryTable:
    """A state machine over token ids. The state is odd after a boundary token."""

    token_class: Tensor  # [vocabulary]; ids past the end are of class 0
    next_state: Tensor  # [classes, states]

    def to(self, device: torch.device) -> "BoundaryTable":
        return BoundaryTable(self.token_class.to(device), self.next_state.to(device))


@dataclass(frozen=True)
class Rows:
    """What all layers know about each row."""

    spans: Tensor  # [B, 3]: first valid position, number of valid positions, one past the last
    positions: Tensor  # [B, capacity]: rank → position, filled only where the span has holes
    closed: Tensor  # [B]: the last step ran to its end
    probes: Tensor  # [B, PROBES, H, D]: keys of the deepest layer, as of the last step
    boundary_state: Tensor  # [B]
    steps: Tensor  # [B]: earlier steps of this sequence; 0 when it has no selection
    restarts: Tensor  # [B]: steps in a row that did not continue the one before

    @classmethod
    def allocate(cls, shape: Shape) -> "Rows":
        def zeros(*size: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape.rows, *size, dtype=dtype, device=shape.device)

        probes = zeros(PROBES, shape.heads, shape.head_size, dtype=shape.dtype)
        return cls(zeros(3), zeros(shape.capacity), zeros(), probes, zeros(), zeros(), zeros())


@dataclass(frozen=True)
class Heads:
    """Each head's schedule and selection. Shapes are one layer's; all layers together have a leading L."""

    slow: Tensor  # [B, H]: this step reads everything
    forced: Tensor  # [B, H]: a head goes slow wherever this is set
    age: Tensor  # [B, H]
    recent_start: Tensor  # [B, H]: rank of the first recent position
    kept: Tensor  # [B, H, W]: positions of sink, then selected; see `ranks_torch.fast_subset`
    far: Tensor  # [B, H, G]: the share of the softmax on selected, at the last slow step
    anchor: Tensor  # [B, H, G, D]: the query of the last slow step
    usual_drift: Tensor  # [B, H, G]
    miss: Tensor  # [B, H, G]
    miss_count: Tensor  # [B, H, G]: the weight of what `miss` has averaged
    packed_keys: Tensor | None  # [B, H, W, D]
    packed_values: Tensor | None  # [B, H, W, E]

    @classmethod
    def allocate(cls, shape: Shape, policy: Policy, packed: bool) -> "Heads":
        def zeros(*size: int, dtype: torch.dtype = torch.int32) -> Tensor:
            # Layers start at aligned addresses; otherwise Triton would compile each kernel for both alignments.
            size = (shape.rows, shape.heads, *size)
            flat = torch.zeros(shape.layers, _round_up(math.prod(size)), dtype=dtype, device=shape.device)
            return flat[:, : math.prod(size)].unflatten(1, size)

        width = _kept_width(shape, policy)
        sizes = (shape.head_size, shape.value_size)
        keys, values = (zeros(width, size, dtype=shape.dtype) if packed else None for size in sizes)
        far, usual_drift, miss, miss_count = (zeros(shape.group, dtype=torch.float32) for _ in range(4))
        anchor = zeros(shape.group, shape.head_size, dtype=torch.float32)
        return cls(
            zeros(), zeros(), zeros(), zeros(), zeros(width), far, anchor, usual_drift, miss, miss_count, keys, values
        )

    def layer(self, index: int) -> "Heads":
        return replace(self, **{name: tensor[index] for name, tensor in vars(self).items() if tensor is not None})


@dataclass(frozen=True)
class Partials:
    """Attention over parts of a head's positions, until the next kernel merges them."""

    outputs: Tensor  # [slots, G, E]
    log_sums: Tensor  # [slots, G]
    far: Tensor  # [slots, G]
    slot_ranges: Tensor  # [B, H, 2]: the slots that hold a head's parts

    @classmethod
    def allocate(cls, shape: Shape) -> "Partials":
        slots = shape.rows * shape.heads + _PROGRAMS_PER_SM * multiprocessors(shape.device)
        return cls(
            _scratch(shape, slots, shape.group, shape.value_size),
            _scratch(shape, slots, shape.group),
            _scratch(shape, slots, shape.group),
            _scratch(shape, shape.rows, shape.heads, 2, dtype=torch.int32),
        )


@dataclass(frozen=True)
class Evidence:
    """What a slow step leaves for the Selector, by rank."""

    logits: Tensor  # [B, H, G, capacity]; float32, since some models' logits are too large for 16 bits to rank
    log_sums: Tensor  # [B, H, G]
    key_norms: Tensor | None  # [B, H, capacity], for the paper selector
    sink_logits: Tensor | None  # [B, H, G], for the far guard; -inf where the layer has none

    @classmethod
    def allocate(cls, shape: Shape, key_norms: bool, sink_logits: bool) -> "Evidence":
        heads = (shape.rows, shape.heads)
        return cls(
            _scratch(shape, *heads, shape.group, shape.capacity),
            _scratch(shape, *heads, shape.group),
            _scratch(shape, *heads, shape.capacity) if key_norms else None,
            _scratch(shape, *heads, shape.group) if sink_logits else None,
        )


@dataclass(frozen=True)
class Ranking:
    """The Selector's scratch, by candidate."""

    scores: Tensor  # [B, H, capacity]
    chosen: Tensor  # [B, H, W]: the selected candidates, ascending
    terms: Tensor  # [B, H, 2, capacity]: what one scoring kernel hands to the next, then top-K's shortlist
    chunk_totals: Tensor  # [B, H, G + PAPER_SUMS, chunks]

    @classmethod
    def allocate(cls, shape: Shape, policy: Policy) -> "Ranking":
        heads = (shape.rows, shape.heads)
        return cls(
            _scratch(shape, *heads, shape.capacity),
            _scratch(shape, *heads, _kept_width(shape, policy), dtype=torch.int32),
            _scratch(shape, *heads, 2, shape.capacity),
            _scratch(shape, *heads, shape.group + PAPER_SUMS, math.ceil(shape.capacity / CHUNK)),
        )


def _scratch(shape: Shape, *size: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(size, dtype=dtype, device=shape.device)


def _kept_width(shape: Shape, policy: Policy) -> int:
    return _round_up(min(max(policy.sink + policy.selected, 1), shape.capacity))


def _round_up(count: int) -> int:
    return math.ceil(count / 16) * 16
