"""Shares a step's rows out between SFI and dense attention, and opens and closes SFI's part.

A model may run its layers in any order, and more than once. So the host does that, around vLLM's graph.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from sfi_compile.integrations.vllm import log, monitor, private
from sfi_compile.integrations.vllm.layers import MOST_TURNS, Layers
from sfi_compile.integrations.vllm.low_bit import Group
from sfi_compile.integrations.vllm.prefill import SampledRow
from sfi_compile.integrations.vllm.private import Engine, graphs, runner
from sfi_compile.integrations.vllm.private.runner import Scheduled
from sfi_compile.integrations.vllm.requests import DECODE, PREFILL, Reason
from sfi_compile.integrations.vllm.rows import Part, Rows, Taken
from sfi_compile.kernels.common.step import BLOCK, round_up
from sfi_compile.runtime import counters, prefill
from sfi_compile.runtime.counters import Counts
from sfi_compile.runtime.methods import Method

_HOST = torch.device("cpu")


class Share(NamedTuple):
    """Who attends to which rows of a step."""

    decoding: Taken | None = None
    turns: Taken | None = None  # the few tokens that follow a long cached prefix
    prefilling: Sequence[SampledRow] = ()
    widened: Sequence[Group] = ()  # on codes, all rows that do not decode
    needs_dense: bool = True
    dense: tuple[np.ndarray, Part] | None = None  # its rows, if not all


class Steps:
    def __init__(self, engine: Engine, layers: Layers) -> None:
        self._layers, self._is_exact = layers, engine.is_exact
        self._rows = Rows(engine.slots, layers.device, layers.wants_tokens)
        self._turns = Rows(MOST_TURNS, layers.device)
        self._is_new = np.ones(engine.slots, dtype=bool)  # the slot's row is to sketch its pages afresh
        self._newest: tuple[Scheduled | None, Share] = None, Share()
        self._has_overflowed = False
        devices, tell = {layers.device, _HOST}, partial(monitor.tell_of_steps, len(layers.states))
        tallies = [counters.counters_for(device, each) for device in devices for each in layers.coverages]
        self.monitor = monitor.Monitor(tallies, private.log_interval(), tell) if engine.is_speaker else None

    def share(self, rows: int, tokens: int, width: int, is_causal: bool) -> Share:
        """Opens the step that is being prepared. With its padding, it has so many rows of up to `width` tokens."""
        if (step := runner.scheduled()) is None:
            if width not in self._layers.widths or tokens != rows * width or graphs.is_capturing_plain():
                return Share()
            self._open(self._layers.states, taken := self._rows.take_made_up(rows, width))
            return Share(taken, needs_dense=False)
        if step is not self._newest[0]:  # each of vLLM's groups of layers asks
            self._newest = step, self._share(step, rows, is_causal)
        return self._newest[1]

    def made_up_turn(self) -> Taken:
        self._open(self._layers.turn_states, taken := self._turns.take_made_up(1, self._layers.turn_width))
        return taken

    @property
    def reads(self) -> tuple[int, int]:
        """The positions that steps have read so far, with the sketch by its bytes, and those of dense attention."""
        counts = Counts(*self.monitor.latest.sum(0).tolist()) if self.monitor else Counts(0, 0, 0, 0, 0)
        return counts.positions_read + counts.sketch_read, counts.dense_positions

    def renew(self) -> None:
        self._is_new[:] = True

    def _share(self, step: Scheduled, padded: int, is_causal: bool) -> Share:
        layers, is_left = self._layers, np.ones(len(step.slots), dtype=bool)
        self._is_new[step.slots[step.is_prefilling]] = True
        decoding = self._decode(step, padded, layers.widths[-1] if is_causal else 1, is_left)
        step.is_plain = decoding is None
        # A model may let some requests attend in both directions.
        prefills = layers.prefills if is_causal and step.is_prefilling.any() else None
        turn_rows = self._turn_rows(step) if prefills and layers.turn_states else np.empty(0, dtype=int)
        turns = self._take_turns(step, turn_rows) if len(turn_rows) else None
        prefilling = prefills.take(step, turn_rows) if prefills else []
        widened = layers.coded.groups(step, is_left, turn_rows, prefilling) if layers.coded else ()
        if decoding or turns or prefilling:
            layers.refresh_scales()
        is_left[[*turn_rows, *(each.row for each in prefilling)]] = False
        rows = np.flatnonzero(is_left)
        dense = (rows, Part.of(step, rows)) if 0 < len(rows) < len(is_left) else None
        return Share(decoding, turns, prefilling, widened, bool(len(rows)), dense)

    def _decode(self, step: Scheduled, padded: int, widest: int, is_left: np.ndarray) -> Taken | None:
        """Opens the rows that feed one token and its draft, unless vLLM can have them all. Those are no longer left."""
        layers, is_short = self._layers, step.most_lengths <= self._layers.most_read_whole
        is_decoding = ~step.is_prefilling
        step.requests.note(DECODE, step.slots[is_decoding & is_short], Reason.SHORT)
        # A prompt's last token may come alone, as after a prefix hit, and vLLM then replays a decode graph. Its row is
        # slow, and new in the next step. On codes it is left to prefill, which gives a row its edges.
        is_lone = step.counts - step.drafts == 1
        rows = np.flatnonzero((is_decoding | is_lone & (not layers.coded)) & (step.counts <= widest))
        if not len(rows) or (self._is_exact and not step.is_draft):
            return None
        slots, is_all = step.slots[rows], len(rows) == len(is_left)
        is_slow = step.is_prefilling[rows] | (step.requests.refusals[DECODE, slots] > 0)
        if not (is_fast := ~is_slow & ~is_short[rows]).any() and layers.can_be_plain:
            self._count_plain(step.most_lengths[rows])
            return None
        width = next(each for each in layers.widths if each >= step.counts[rows].max())
        taken = self._rows.take(step, rows, width, padded * is_all, self._is_new[slots], is_slow)
        self._is_new[slots], is_left[rows] = step.is_prefilling[rows], False
        self._note_room(step, rows, is_fast)
        self._open(layers.states, taken, step, fits_budget=bool(is_short[rows].all()))
        return taken

    def _count_plain(self, lengths: np.ndarray) -> None:
        """On the host, so that such a step launches nothing of ours."""
        for state, coverage in zip(self._layers.states, self._layers.coverages, strict=True):
            heads = state.shape.layers * state.shape.heads
            steps, positions = heads * len(lengths), heads * int(lengths.sum())
            counters.add(counters.counters_for(_HOST, coverage), list(Counts(1, steps, steps, positions, positions)))

    def _note_room(self, step: Scheduled, rows: np.ndarray, is_fast: np.ndarray) -> None:
        room = self._layers.room
        fits = (-(-step.most_lengths[rows] // BLOCK)).cumsum() * BLOCK <= room
        step.requests.note(DECODE, step.slots[rows], np.where(fits, Reason.SAMPLED, Reason.NO_ROOM) * is_fast)
        if (is_fast & ~fits).any() and not self._has_overflowed:
            self._has_overflowed = True
            log.warning("SFI has room for %d tokens a step. Requests past that run dense.", room)

    def _turn_rows(self, step: Scheduled) -> np.ndarray:
        layers, lengths = self._layers, step.most_lengths
        is_turn = step.has_joined & (lengths == step.prompt_lengths)
        is_turn &= step.requests.refusals[PREFILL, step.slots] == Reason.NONE
        is_turn &= (step.counts > 1) & (step.counts <= layers.turn_width)
        is_turn &= (lengths >= prefill.LEAST_PROMPT) & (lengths - step.counts >= layers.most_turn_read_whole)
        rows = np.flatnonzero(is_turn)[:MOST_TURNS]
        return rows[np.cumsum([round_up(each, BLOCK) for each in lengths[rows]]) <= layers.turn_states[0].shape.scratch]

    def _take_turns(self, step: Scheduled, rows: np.ndarray) -> Taken:
        slots, every = step.slots[rows], np.ones(len(rows), dtype=bool)
        taken = self._turns.take(step, rows, self._layers.turn_width, 0, every, ~every)
        self._is_new[slots] = False
        step.requests.note(PREFILL, slots, Reason.SAMPLED)
        self._open(self._layers.turn_states, taken, step)
        return taken

    def _open(
        self, states: Sequence[Method], taken: Taken, step: Scheduled | None = None, fits_budget: bool = False
    ) -> None:
        for state in states:
            state.fits_budget = fits_budget
            state.open(taken.batch)
        if step is not None:
            step.afterwards += [state.close for state in states]
            step.afterwards += [self.monitor.refresh] if self.monitor else []
