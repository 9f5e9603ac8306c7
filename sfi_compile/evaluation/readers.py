"""Ways to decode a reply from one prefilled cache: SFI on the real backend, dense, and a sliding window."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sfi_compile import Config, report
from sfi_compile.evaluation import fp8
from sfi_compile.instruments import CompiledModel, with_top_k
from sfi_compile.models.static_cache import RewindableCache

_CHUNK = 256


@dataclass
class Reading:
    """One pass over a reply. `step` takes a token and gives the next one's logits; the shares are set at the end."""

    step: Callable[[int], Tensor]
    slow_share: float = 1.0
    kv_read_share: float = 1.0
    bytes_read_share: float = 1.0


def window_share(width: int, start: int, steps: int) -> float:
    """The KV read share of reading at most `width` positions at each step after `start` tokens."""
    lengths = range(start + 1, start + steps + 1)
    return sum(min(width, length) for length in lengths) / sum(lengths)


class Readers:
    def __init__(self, model: Any, length: int, config: Config) -> None:
        """`config` gives the options that shape the graph: the tokenizer, the compiler and the dense layers."""
        self._model, self._cache = model, RewindableCache(model, length)
        self._config = config
        self._document_length = self.prompt_length = 0

    def load(self, document: list[int]) -> None:
        if self._document_length:
            self._cache.rewind(0)
        self._model.base_model(self._ids(document), **self._cache.keywords)
        self._document_length = self.prompt_length = len(document)

    def ask(self, question: list[int]) -> None:
        self._cache.rewind(self._document_length)
        if question:
            self._model.base_model(self._ids(question), **self._cache.keywords)
        self.prompt_length = self._document_length + len(question)

    @contextmanager
    def sfi(self, config: Config, attend: Callable[..., Tensor] | None = None) -> Iterator[Reading]:
        self._compiled.restart(config, attend)
        compiled = self._compiled.model
        self._cache.rewind(self.prompt_length)
        reading = Reading(lambda token: compiled(self._ids([token]), **self._cache.keywords).logits[0, -1])
        # On a CPU, oneDNN takes three times as long as torch's own kernel to project one bfloat16 token.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), report() as counts:
            yield reading
        # The report covers the rewritten layers. Here a layer left dense counts as slow.
        rewritten = 1 - len(counts.skipped) / len(self._cache.layers)
        reading.slow_share = 1 - rewritten * (1 - counts.slow_share)
        reading.kv_read_share = 1 - rewritten * (1 - counts.kv_read_share)
        reading.bytes_read_share = 1 - rewritten * (1 - counts.bytes_read_share)

    @contextmanager
    def rounded(self) -> Iterator[Reading]:
        """Dense on an FP8 cache, but for the layers that are left dense."""
        with self.sfi(replace(self._config, max_interval=1), fp8.RoundedAttention(in_place=False)) as reading:
            yield reading
        reading.bytes_read_share = fp8.BYTES / self._model.dtype.itemsize

    @contextmanager
    def uncompiled(self, expected: Sequence[int], sink: int = 0, width: int | None = None) -> Iterator[Reading]:
        """Dense, or with `width` a window of the first `sink` positions and the newest others.

        Neither keeps any state, so they work ahead along `expected` for as long as that is what gets fed.
        """
        fed: list[int] = []
        ahead: list[tuple[int, Tensor]] = []

        def step(token: int) -> Tensor:
            if not ahead or ahead[0][0] != token:
                on_course = [*fed, token] == expected[: len(fed) + 1]
                chunk = list(expected[len(fed) : len(fed) + _CHUNK]) if on_course else [token]
                logits = self._masked_logits(chunk, self.prompt_length + len(fed), sink, width)
                ahead[:] = zip(chunk, logits, strict=True)
            fed.append(token)
            return ahead.pop(0)[1]

        reading = Reading(step)
        yield reading
        if width is not None:
            reading.slow_share, reading.kv_read_share = 0, window_share(width, self.prompt_length, len(fed))
            reading.bytes_read_share = reading.kv_read_share

    @cached_property
    def _compiled(self) -> CompiledModel:
        """One graph serves all options. Its states would get no boundary table without a trigger that needs one."""
        self._cache.rewind(self.prompt_length)
        compiled = CompiledModel(
            self._cache, replace(with_top_k(self._config), trigger="boundary", max_interval=2), self._ids([0])
        )
        if not compiled.state_bytes:
            raise ValueError("SFI runs in none of this model's layers, so there is nothing to evaluate.")
        return compiled

    def _masked_logits(self, tokens: list[int], start: int, sink: int, width: int | None) -> Tensor:
        self._cache.rewind(start)
        mask = None
        if width is not None:
            positions = torch.arange(self._cache.capacity, device=self._model.device)
            distances = positions[start : start + len(tokens), None] - positions
            hidden = (distances < 0) | ((distances >= width - sink) & (positions >= sink))
            mask = hidden[None, None].to(self._model.dtype) * torch.finfo(self._model.dtype).min
        return self._model(self._ids(tokens), attention_mask=mask, **self._cache.keywords).logits[0]

    def _ids(self, tokens: list[int]) -> Tensor:
        return torch.tensor([tokens], device=self._model.device)
