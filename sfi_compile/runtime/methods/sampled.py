"""The default method: each step scans the sketch of the keys, and attends to a weighted sample."""

from dataclasses import replace

import torch
from torch import Tensor

from sfi_compile.config import Config
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.step import BLOCK, Batch, Budget
from sfi_compile.kernels.low_bit import coded_bytes
from sfi_compile.kernels.sampled import SampledStep, Scratch, Slots, WorkQueue, position_bytes, reads_for, rotation_for
from sfi_compile.runtime.methods import INT32_SAFE, Method, tensors_in

# A scan pays if it spares this many candidates for each selected one, or this many in all.
_SPARED_EACH, _SPARED_IN_ALL = 2, 4096
_GROWTH = 2 / 3  # the power of their number by which a shared sample grows, so that real tokens err as lone ones do


class Sampled(Method):
    """The sampled method. No sample outlives its step, so nothing goes stale but a sketch whose keys were edited.

    A row may have up to `shape.width` tokens. Those past its `queries` should repeat one, since all steer the draw.
    """

    step: SampledStep

    @classmethod
    def budget_for(cls, config: Config, width: int = 1) -> Budget:
        # Only whole blocks are sketched, so the newest one must be recent.
        selected = round(min(config.selected, INT32_SAFE) * width**_GROWTH)
        budget = super().budget_for(replace(config, recent=max(config.recent, BLOCK), selected=selected))
        return replace(budget, most_read_whole=budget.size + min(_SPARED_EACH * budget.selected, _SPARED_IN_ALL))

    @classmethod
    def fast_reads(cls, config: Config, length: int) -> int:
        return reads_for(cls.budget_for(config), length)

    @classmethod
    def needs_sketch(cls, config: Config, capacity: int) -> bool:
        return capacity > cls.budget_for(config).most_read_whole

    def _allocate(self) -> None:
        shape, self._can_scan = self.shape, self.shape.capacity > self.budget.most_read_whole
        self._slots = Slots(shape.zeros(shape.slots), shape.zeros(shape.slots))
        self._sketched, self._first_lengths = shape.zeros(shape.rows), shape.zeros(shape.rows)
        budget = self.budget if self._can_scan else replace(self.budget, selected=0)
        self._scratch = Scratch.allocate(shape, budget, self._counters[3:4])
        self._queue = WorkQueue.allocate(shape, budget) if shape.is_ragged and self._can_scan else None
        self.lasting, self.scratch = list(self._slots), tensors_in(self._scratch, self._queue or ())
        rotation_for(shape.head_size, shape.device)  # which could not be uploaded during a capture

    def share_slots(self, other: "Sampled") -> None:
        """Takes turns with another state on the same layers, so that neither sketches a block again."""
        self._slots = other._slots
        self.lasting = []

    def resume(self, sketched: Tensor) -> None:
        self._slots.age.zero_()
        self._slots.sketched.copy_(sketched)

    def forget_sketch(self) -> None:
        self._slots.sketched.zero_()

    def open(self, batch: Batch) -> None:
        rows, fed = len(batch.lengths), batch._replace(tokens=None)
        if batch.queries is not None:
            lengths = torch.sub(batch.lengths, batch.queries - 1, out=self._first_lengths[:rows])
            batch = batch._replace(lengths=lengths, queries=None)
        self.step = SampledStep(*self._step_fields(batch), fed, self._sketched[:rows], self._scratch, self._queue)
        self.kernels.open_sampled(self.step, self._slots)

    def attend(self, layer: int, attention: Attention, is_counted: bool = True) -> Tensor:
        kernels, step = self.kernels, self.step
        if self.fits_budget or not self._can_scan:
            return self._attend_densely(attention, step.fed)
        # The last launch stores codes. The first stores plain K and V, but does not visit a ragged batch's slow rows.
        # Neither stores several tokens.
        is_coded, width = attention.view.codes is not None, attention.query.shape[2]
        if attention.new is not None and is_coded and width > 1:
            kernels.encode(attention.view, attention.new, step.fed._replace(is_new=None), width)
            attention = replace(attention, new=None)
        elif not is_coded and (step.queue is not None or width > 1):
            kernels.store_kv(attention, step.fed)
            attention = replace(attention, new=None)
        if width < self.shape.width:
            queue = step.queue and step.queue.for_lines(attention.lines)
            step = replace(step, scratch=step.scratch.for_lines(attention.lines), queue=queue)
        if not is_counted:
            step = replace(step, scratch=step.scratch._replace(reads=torch.empty_like(step.scratch.reads)))
        kernels.make_scan_query(replace(attention, new=None) if is_coded else attention, step)
        kernels.scan(attention, step)
        return kernels.attend_sampled(attention, step)

    def close(self) -> None:
        shape, (scanned, whole) = self.shape, position_bytes(self.shape)
        if shape.key_bits:
            whole = coded_bytes(shape.head_size, shape.value_size, shape.key_bits, shape.dtype)
        self.kernels.count_step(self.step, self._counters, scanned, whole)
