"""What a worker knows of the request in each slot, and how many have run dense."""

from collections import Counter
from collections.abc import Iterable
from enum import IntEnum
from typing import Any

import numpy as np

PHASES, (PREFILL, DECODE) = ("prefill", "decode"), range(2)


class Reason(IntEnum):
    """Why a phase of a request was dense. Of those that its steps had, the last one here stands."""

    NONE = 0
    OFF = 1
    SHORT = 2
    PROMPT_LOGPROBS = 3
    NO_ROOM = 4
    REQUESTED = 5
    SAMPLED = 6


class Requests:
    def __init__(self, slots: int) -> None:
        self.refusals = np.zeros((len(PHASES), slots), dtype=np.int8)  # the request's own reason to stay dense, if any
        self.dense = Counter[tuple[str, str]]()  # finished ones, by phase and reason
        self._reasons = np.zeros_like(self.refusals)
        self._ends = np.zeros(slots, dtype=np.int64)

    def add(self, slot: int, wants_dense: bool, scores_prompt: bool) -> None:
        self.refusals[:, slot] = Reason.REQUESTED if wants_dense else (Reason.PROMPT_LOGPROBS * scores_prompt, 0)
        self._reasons[:, slot], self._ends[slot] = Reason.NONE, -1

    def advance(self, slots: np.ndarray, is_prefilling: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Notes a step, and says which rows have *joined*: they prefill, and not from where their last step ended."""
        has_joined, phases = is_prefilling & (starts != self._ends[slots]), np.where(is_prefilling, PREFILL, DECODE)
        self._ends[slots] = ends
        self.note(phases, slots, np.maximum(self.refusals[phases, slots], Reason.OFF))
        return has_joined

    def note(self, phases: Any, slots: Any, reasons: Any) -> None:
        self._reasons[phases, slots] = np.maximum(self._reasons[phases, slots], reasons)

    def finish(self, slots: Iterable[int]) -> None:
        for slot in slots:
            for phase, reason in zip(PHASES, self._reasons[:, slot].tolist(), strict=True):
                if Reason.NONE < reason < Reason.SAMPLED:
                    self.dense[phase, Reason(reason).name.lower()] += 1
