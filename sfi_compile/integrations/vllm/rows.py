"""Makes the step batch from what vLLM has scheduled. SFI takes the rows that have one new token."""

from typing import NamedTuple

import numpy as np
import torch

from sfi_compile.integrations.vllm.private import upload
from sfi_compile.integrations.vllm.private.runner import Scheduled
from sfi_compile.kernels.common.step import BLOCK, Batch, round_up


class Taken(NamedTuple):
    """SFI's part of a step."""

    batch: Batch
    rows: slice  # of vLLM's
    tokens: slice
    is_all: bool  # no row is left for dense attention
    longest: int | None  # None in a made-up step, whose graph may be replayed at any length
    positions: int  # of scratch


class Rows:
    """Holds the batch at fixed addresses, since CUDA graphs read it."""

    def __init__(self, slots: int, device: torch.device, wants_tokens: bool, has_codes: bool) -> None:
        # A `Batch`'s first five. Rounding up aligns each, or Triton would compile for each alignment.
        self._columns = torch.zeros(5, round_up(slots, 4), dtype=torch.int32, device=device)
        self._is_new, self._wants_tokens = np.ones(slots, dtype=bool), wants_tokens
        self._has_codes = has_codes

    def take(self, step: Scheduled, padded: int) -> Taken | None:
        """SFI's part of a step, to be taken only once. A CUDA graph may have `padded` the step to more rows."""
        # A prompt's last token may come alone, as after a prefix hit. Its row is slow then, and new in the next step.
        self._is_new[step.slots[step.is_prefilling]] = True
        # On codes it is left to prefill, which gives a row its edges.
        is_single = np.append((step.counts == 1) & ~(step.is_prefilling & self._has_codes), False)
        first = int(is_single.argmax())
        count = int(is_single[first:].argmin())  # vLLM sorts rows so that these are adjacent
        if not count:
            return None
        rows, tokens = slice(first, first + count), slice(int(step.starts[first]), int(step.starts[first + count]))
        slots, staged = step.slots[rows], np.zeros(self._columns.shape, dtype=np.int32)
        staged[0, :count], staged[3, :count] = slots, self._is_new[slots]
        self._is_new[slots] = staged[4, :count] = step.is_prefilling[rows]
        upload(staged, self._columns)
        self._columns[1, :count] = step.lengths[rows]
        if self._wants_tokens:
            self._columns[2, :count] = step.tokens[tokens]
        lengths = step.most_lengths[rows]
        sizes = int(lengths.max()), int((-(-lengths // BLOCK)).sum()) * BLOCK
        if count == len(step.slots):
            return Taken(self._batch(padded), slice(0, padded), slice(0, padded), True, *sizes)
        return Taken(self._batch(count), rows, tokens, False, *sizes)

    def renew(self) -> None:
        """Has every row sketch its pages afresh."""
        self._is_new[:] = True

    def take_made_up(self, count: int) -> Taken:
        """All rows of a made-up step. They name slots that may be in use, and with no length leave those alone."""
        self._columns.zero_()
        return Taken(self._batch(count), slice(0, count), slice(0, count), True, None, 0)

    def _batch(self, count: int) -> Batch:
        slots, lengths, tokens, is_new, is_slow = self._columns[:, :count]
        return Batch(slots, lengths, tokens if self._wants_tokens else None, is_new, is_slow)
