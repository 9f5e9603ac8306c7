"""Picks rows out of vLLM's step, and makes a batch of them."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sfi_compile.integrations.vllm.private import upload, uploaded
from sfi_compile.integrations.vllm.private.runner import Scheduled
from sfi_compile.kernels.common.step import Batch, round_up

Index = Tensor | slice


class Part(NamedTuple):
    """Some of a step's rows. Adjacent ones that need no padding are sliced, and others are copied."""

    rows: Index
    tokens: Index
    real: Tensor | None = None  # among those, if some only pad their row

    @classmethod
    def of(cls, step: Scheduled, rows: np.ndarray, width: int | None = None) -> "Part":
        """With a `width`, each row repeats its last token until it has so many."""
        counts, device = step.counts[rows, None], step.lengths.device
        places = np.arange(width or counts.max())
        tokens, is_real = step.starts[rows, None] + np.minimum(places, counts - 1), places < counts
        if width is None or is_real.all():
            return cls(_index(rows, device), _index(tokens[is_real], device))
        return cls(
            _index(rows, device), *(uploaded(each, device) for each in (tokens.ravel(), np.flatnonzero(is_real)))
        )

    @contextlib.contextmanager
    def written(self, output: Tensor) -> Iterator[Tensor]:
        """The place for its tokens' results, which are in `output` afterwards."""
        if isinstance(self.tokens, slice):
            yield output[self.tokens]
        else:
            yield (own := output.new_empty(len(self.tokens), *output.shape[1:]))
            real = slice(None) if self.real is None else self.real
            output[self.tokens[real]] = own[real]


def _index(rising: np.ndarray, device: torch.device) -> Index:
    first, last = int(rising[0]), int(rising[-1])
    return slice(first, last + 1) if last - first + 1 == len(rising) else uploaded(rising, device)


class Taken(NamedTuple):
    """Rows that SFI attends to together."""

    batch: Batch
    part: Part
    width: int


class Rows:
    """Holds a batch at fixed addresses, since CUDA graphs read it."""

    def __init__(self, most: int, device: torch.device, wants_tokens: bool = False) -> None:
        # A `Batch`'s first six. Rounding up aligns each, or Triton would compile for each alignment.
        self._columns = torch.zeros(6, round_up(most, 4), dtype=torch.int32, device=device)
        self._wants_tokens = wants_tokens

    def take(
        self, step: Scheduled, rows: np.ndarray, width: int, padded: int, is_new: np.ndarray, is_slow: np.ndarray
    ) -> Taken:
        """The batch of those rows, and of the empty ones with which a CUDA graph has `padded` them to more."""
        part, staged = Part.of(step, rows, width), self._blank()
        staged[[0, 3, 4, 5], : len(rows)] = step.slots[rows], is_new, is_slow, step.counts[rows]
        upload(staged, self._columns)
        self._columns[1, : len(rows)] = step.lengths[part.rows]
        if self._wants_tokens:
            self._columns[2, : len(rows)] = step.tokens[part.tokens]
        return self._first(padded, width) if padded > len(rows) else self._first(len(rows), width)._replace(part=part)

    def take_made_up(self, count: int, width: int) -> Taken:
        """All rows of a made-up step. They name slots that may be in use, and with no length leave those alone."""
        upload(self._blank(), self._columns)
        return self._first(count, width)

    def _blank(self) -> np.ndarray:
        staged = np.zeros(self._columns.shape, dtype=np.int32)
        staged[5] = 1
        return staged

    def _first(self, count: int, width: int) -> Taken:
        slots, lengths, tokens, is_new, is_slow, queries = self._columns[:, :count]
        tokens, queries = tokens if self._wants_tokens else None, queries if width > 1 else None
        part = Part(slice(0, count), slice(0, count * width))
        return Taken(Batch(slots, lengths, tokens, is_new, is_slow, queries), part, width)
