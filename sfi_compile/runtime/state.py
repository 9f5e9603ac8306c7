"""The method, for a group of layers of one shape. A step is `open`, then `attend` for each layer, then `close`."""

from dataclasses import replace

import torch
from torch import Tensor

from sfi_compile.config import Config
from sfi_compile.kernels import Kernels
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.pieces import Deal
from sfi_compile.kernels.schedule import BoundaryTable
from sfi_compile.kernels.sketch import Aim, empty_sketch
from sfi_compile.kernels.step import Batch, Evidence, Heads, Policy, Ranking, Shape, Step
from sfi_compile.kernels.view import KVView, Sketch
from sfi_compile.runtime.second_stream import SecondStream
from sfi_compile.runtime.selection import select_anew, selector_of
from sfi_compile.selectors import LookaheadSelector

# How many layers the Selector may lag behind before attention has to wait for its scratch.
_RING = 3


class State:
    """Allocates all its memory at once. Between steps, rows may join, leave and change order."""

    step: Step  # the newest, of all layers

    def __init__(
        self, config: Config, shape: Shape, kernels: Kernels, boundaries: BoundaryTable | None, counters: Tensor
    ) -> None:
        self.shape, self.kernels, self.policy = shape, kernels, Policy.of(config)
        self.fits_budget = False  # the caller's promise that no row is longer than `Policy.most_read_whole`
        self.second_stream = SecondStream(shape.device)
        self._boundaries, self._counters, self._selector = boundaries, counters, selector_of(config)
        self.heads = Heads.allocate(shape, self.policy)
        self._layers = [self.heads.layer(layer) for layer in range(shape.layers)]
        self._slow, self._offsets = shape.by_head(), self.heads.age.new_zeros(shape.slots)
        self.packed: list[KVView] = []
        self.evidence: list[Evidence] = []
        self.ranking = None if self.policy.is_dense or self.policy.draws_in_scan else Ranking.allocate(shape)
        self.aim = Aim.allocate(shape, counters[3:4]) if self.policy.bits else None
        self.deal = Deal.allocate(shape, self.policy) if shape.is_ragged and self.can_scan else None
        if self.ranking is None:
            return
        extras = not isinstance(self._selector, LookaheadSelector), self.policy.far_limit is not None
        self.evidence = [Evidence.allocate(shape, *extras) for _ in range(1 if self.aim else min(shape.layers, _RING))]
        sizes = [(shape.slots, shape.heads, self.heads.width, size) for size in (shape.head_size, shape.value_size)]
        for _ in range(shape.layers if config.layout == "packed" else 0):
            keys, values = (torch.zeros(size, dtype=shape.dtype, device=shape.device) for size in sizes)
            self.packed.append(KVView(keys, values))

    @property
    def can_scan(self) -> bool:
        return self.policy.scans_within(self.shape.capacity)

    def open(self, batch: Batch) -> None:
        rows = len(batch.slots)
        step = Step(batch, self.policy, self.heads, self._slow[:, :rows], self._offsets[:rows], deal=self.deal)
        self.kernels.open_step(step, self.shape, self._boundaries, self._counters)
        # Or Triton would compile the other kernels anew for the tokens' dtype and alignment.
        self.step = replace(step, batch=batch._replace(tokens=None))
        if self.deal is not None:
            self.kernels.deal(self.step, self.shape)

    def layer_step(self, layer: int) -> Step:
        packed = self.packed[layer] if self.packed else None
        return replace(self.step, heads=self._layers[layer], slow=self.step.slow[layer], packed=packed)

    def attend(self, layer: int, attention: Attention, is_counted: bool = True) -> Tensor:
        """If the policy scans a sketch, the view needs one from `new_sketch`. The state keeps it up to date.

        Without `reuse`, a layer may attend again in the same step. Only one of its calls `is_counted`.
        """
        step = self.layer_step(layer)
        evidence = self.evidence[layer % len(self.evidence)] if self.evidence else None
        self.second_stream.reclaim(layer % _RING)
        scans = self.can_scan and not self.fits_budget
        # Aiming can store K and V too, which spares a launch unless the drift guard needs it anyway. But it does not
        # visit a ragged batch's short rows.
        if not scans or self.policy.drift_limit is not None or self.deal is not None:
            self.kernels.prepare(attention, step)
            attention = replace(attention, new=None)
        if self.aim is not None:
            if scans:
                self.select_from_sketch(attention, step, evidence)
                aim = self.aim if is_counted else self.aim._replace(reads=torch.empty_like(self.aim.reads))
                step = replace(step, weighed=aim if evidence is None else None)
            return self.kernels.attend(attention, step, None)
        output = self.kernels.attend(attention, step, evidence)
        # While all is kept there is nothing to choose, but the far guard weighs it, and a user's selector may watch it.
        is_idle = self.fits_budget and self.policy.far_limit is None and not callable(self._selector)
        # On a GPU, asking would wait for the device.
        if evidence is not None and not is_idle and (not step.slow.is_cpu or step.slow.any()):
            with self.second_stream.fork(layer % _RING):
                self.select(attention.view, step, evidence)
        return output

    def new_sketch(self, blocks: int, positions: int, is_checked: bool = False) -> Sketch | None:
        """For one layer's view, which has so many blocks of so many positions; None if no step would read it.

        Steps keep checking one that `is_checked` against K, for a cache that others may edit.
        """
        return empty_sketch(self.shape, self.policy.bits, blocks, positions, is_checked) if self.can_scan else None

    def select_from_sketch(self, attention: Attention, step: Step, evidence: Evidence | None) -> None:
        self.kernels.aim(attention, step, self.aim)
        self.kernels.scan(attention, step, self.aim, evidence)
        if evidence is not None:
            self.select(attention.view, step, evidence)

    def select(self, view: KVView, step: Step, evidence: Evidence) -> None:
        assert self.ranking is not None
        if self.policy.drift_limit is not None:
            self.kernels.note_misses(step, evidence, self.ranking)
        select_anew(self.kernels, self._selector, step, evidence, self.ranking)
        if self.policy.far_limit is not None:
            self.kernels.note_far(step, evidence, self.ranking)
        if step.packed is not None:
            self.kernels.pack(view, step, self.ranking)

    def close(self) -> None:
        self.second_stream.join()
        self.kernels.close_step(self.step, self.shape, self._counters)

    @property
    def forced(self) -> Tensor:
        """[L, S, H]: a head goes slow wherever this is set."""
        return self.heads.forced[:, : self.shape.slots]

    @property
    def lasting(self) -> list[Tensor]:
        """What one step leaves for the next."""
        return [*tensors_in(self.heads), *(each for view in self.packed for each in (view.keys, view.values))]

    def size_in_bytes(self) -> int:
        scratch = tensors_in(*self.evidence, self.ranking or (), self.aim or (), self.deal or ())
        return sum(tensor.nbytes for tensor in (*self.lasting, *scratch))


def tensors_in(*groups: tuple) -> list[Tensor]:
    return [each for group in groups for each in group if isinstance(each, Tensor)]
