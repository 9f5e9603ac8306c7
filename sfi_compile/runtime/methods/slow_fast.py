"""The paper's method: a slow step reads everything and selects, and the fast steps after it read that selection."""

import math

import torch
from torch import Tensor

from sfi_compile.kernels.attention import Attention, Subset
from sfi_compile.kernels.common.step import Batch, round_up
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.slow_fast import Ranking, Slots, SlowFastStep, Trigger
from sfi_compile.runtime.methods import INT32_SAFE, Method
from sfi_compile.runtime.methods.own_selector import own_scores
from sfi_compile.runtime.methods.second_stream import SecondStream
from sfi_compile.runtime.room import check_memory
from sfi_compile.selectors import PaperSelector

_RING = 3  # layers that the Selector may lag behind before attention has to wait for its scratch


class SlowFast(Method):
    """The paper's method. Selections are logical positions, so they survive a move to other pages."""

    keeps_selection = True
    step: SlowFastStep

    def _allocate(self) -> None:
        shape, selector = self.shape, self.config.selector
        self._selector = PaperSelector() if selector is None or isinstance(selector, str) else selector
        self._second_stream = SecondStream(shape.device)
        self._slots = Slots(*(shape.zeros(shape.slots) for _ in Slots._fields))
        self._recent_starts = shape.zeros(shape.slots)
        by_head = shape.slots, shape.heads, round_up(min(max(self.budget.most_kept, 1), shape.capacity), 16)
        self._kept = shape.zeros(shape.layers, *by_head).copy_(torch.arange(by_head[2], device=shape.device))
        self._ranking = Ranking.allocate(shape)
        ring = range(min(shape.layers, _RING))
        self._logits = [shape.empty(shape.heads, shape.group, shape.scratch) for _ in ring]
        self._key_norms = [shape.empty(shape.heads, shape.scratch) for _ in ring]
        sizes, copies = (shape.head_size, shape.value_size), []
        if self.config.layout == "packed":
            nbytes = shape.layers * math.prod(by_head) * sum(sizes) * shape.dtype.itemsize
            check_memory(f"Packed copies for {shape.slots:,} rows", nbytes, shape.device)
            copies = [shape.zeros(*by_head, size, dtype=shape.dtype) for _ in range(shape.layers) for size in sizes]
        self._packed = [KVView(*pair) for pair in zip(copies[::2], copies[1::2], strict=True)]
        self.lasting = [*self._slots, self._kept, *copies]
        self.scratch = [*self._ranking, *self._logits, *self._key_norms]

    def resume(self, sketched: Tensor) -> None:
        self._slots.age.fill_(self.budget.max_interval)
        self._slots.boundary.zero_()

    def open(self, batch: Batch) -> None:
        trigger = None
        if self._boundaries is not None and batch.tokens is not None:
            min_interval = min(self.config.min_interval or 1, INT32_SAFE)
            trigger = Trigger(batch.tokens, self._boundaries, min_interval, self.config.trigger == "boundary")
        self.step = SlowFastStep(*self._step_fields(batch), self._recent_starts[: len(batch.lengths)])
        self.kernels.open_slow_fast(self.step, self._slots, trigger)

    def attend(self, layer: int, attention: Attention, is_counted: bool = True) -> Tensor:
        step, subset, packed = self.step, self.subset(layer), self._packed[layer] if self._packed else None
        self._second_stream.reclaim(layer % _RING)
        self.kernels.store_kv(attention, step.batch)
        output = self.kernels.attend(attention, step.batch, subset, packed)
        # While all is kept there is nothing to choose, but a user's selector may watch it.
        is_idle = self.fits_budget and not callable(self._selector)
        # On a GPU, asking would wait for the device.
        if not is_idle and (not step.selects.is_cpu or step.selects.any()):
            with self._second_stream.fork(layer % _RING):
                self.select(layer, attention.view)
        return output

    def select(self, layer: int, view: KVView) -> None:
        """The Selector, which turns the slow rows' logits into their new selections."""
        arguments = self.step, self.subset(layer), self._ranking
        if callable(self._selector):
            own_scores(self._selector, *arguments)
        else:
            self.kernels.paper_scores(self._selector, *arguments)
        self.kernels.top_k(*arguments)
        if self._packed:
            self.kernels.pack(*arguments, view, self._packed[layer])

    def subset(self, layer: int) -> Subset:
        return Subset(
            recent_starts=self.step.recent_starts,
            kept=self._kept[layer],
            width=self._kept.shape[3],
            most_kept=self.budget.most_kept,
            selects=self.step.selects,
            offsets=self.step.offsets,
            logits=self._logits[layer % _RING],
            key_norms=self._key_norms[layer % _RING],
            size=self.shape.scratch,
        )

    def settle(self) -> None:
        self._second_stream.join()
