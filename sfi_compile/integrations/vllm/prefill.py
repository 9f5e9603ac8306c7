"""Sampled prefill in vLLM: it takes the rows that feed a long part of a long prompt."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sfi_compile.config import Config
from sfi_compile.integrations.vllm import log, private
from sfi_compile.integrations.vllm.monitor import Monitor, tell_of_prefill
from sfi_compile.integrations.vllm.private import Engine, Layer
from sfi_compile.integrations.vllm.private.runner import Scheduled
from sfi_compile.integrations.vllm.requests import PREFILL, Reason
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.prefill import constants
from sfi_compile.runtime import prefill
from sfi_compile.runtime.prefill import Sampler, Span, tally

_TEXTS = {
    Reason.PROMPT_LOGPROBS: prefill.WANTS_EVERY_POSITION,
    Reason.REQUESTED: "the request asks for dense attention",
}


class SampledRow(NamedTuple):
    row: int
    tokens: slice
    span: Span


def why_dense(engine: Engine, config: Config, layer: Layer) -> str | None:
    if reason := engine.prefill_oddity or prefill.why_dense(config, layer.device, layer.dtypes[0]):
        return reason
    if engine.longest < prefill.LEAST_PROMPT:
        return f"prompts of under {prefill.LEAST_PROMPT} tokens do not gain, and max_model_len is {engine.longest}"
    if engine.most_tokens <= (least := (prefill.LEAST_CHUNKS - 1) * constants.CHUNK):
        return f"a step must feed more than {least} tokens of a prompt, and the scheduler allows {engine.most_tokens}"
    return None


class Prefills:
    def __init__(self, engine: Engine, config: Config, layers: list[Layer]) -> None:
        self._sampler, self._heads = Sampler.of(config), {each.name: each.impl.num_kv_heads for each in layers}
        self._numbers = {each.name: int([*re.findall(r"\d+", each.name), 0][0]) for each in layers}
        self.reason = why_dense(engine, config, layers[0])
        self._scratch_bytes = prefill.scratch_bytes(max(self._heads.values()), engine.longest)
        self._cold = {each.name for each in layers if each.device.type == "cuda" and not self.reason}
        self._tokens = self._products = 0  # the latter for one head
        self._counts = torch.zeros(3, dtype=torch.int64, device=layers[0].device)
        self._spared_before = tally.spared_on(layers[0].device).clone()
        tell, is_logged = partial(tell_of_prefill, sum(self._heads.values())), engine.is_speaker and not self.reason
        self.monitor = Monitor([self._counts], private.log_interval(), tell) if is_logged else None
        if engine.is_speaker and self.reason:
            log.info("SFI leaves prefill dense: %s.", self.reason)
        elif engine.is_speaker:
            text = "SFI samples the prefill of prompts from %d tokens on, with prefill_limit=%g."
            log.info(text, prefill.LEAST_PROMPT, config.prefill_limit)

    def __contains__(self, layer: Layer) -> bool:
        return layer.name in self._heads

    def take(self, step: Scheduled, turns: np.ndarray) -> list[SampledRow]:
        """The step's rows to sample, but for the `turns`."""
        if self.reason or not (rows := [row for row in np.flatnonzero(step.is_prefilling) if row not in turns]):
            return []
        if self.monitor is not None:
            step.afterwards.extend([self._note_counts, self.monitor.refresh])
        return [each for row in rows if (each := self._take(step, row))]

    @property
    def reads(self) -> tuple[int, int]:
        """The products so far, and those of dense attention."""
        _, products, spared = self.monitor.latest[0].tolist() if self.monitor else (0, 0, 0)
        return (dense := products * sum(self._heads.values())) - spared, dense

    def _note_counts(self) -> None:
        """The host's counts go through the device, so that they arrive together with what the draws have spared."""
        tokens, products, spared = self._counts.unbind()
        tokens.fill_(self._tokens)
        products.fill_(self._products)
        torch.sub(tally.spared_on(spared.device), self._spared_before, out=spared)

    def _take(self, step: Scheduled, row: int) -> SampledRow | None:
        stop, count, first = int(step.most_lengths[row]), int(step.counts[row]), int(step.starts[row])
        span = Span(stop - count, stop, int(step.prompt_lengths[row]))
        slot, is_short = step.slots[row], span.prompt < prefill.LEAST_PROMPT
        refusal = step.requests.refusals[PREFILL, slot]
        tally.count(
            "model",
            _TEXTS.get(refusal, prefill.TOO_SHORT if is_short else None),
            span.products * sum(self._heads.values()),
        )
        self._tokens, self._products = self._tokens + count, self._products + span.products
        step.requests.note(PREFILL, slot, refusal or (Reason.SAMPLED if span.sampled else Reason.SHORT))
        return SampledRow(int(row), slice(first, first + count), span) if span.sampled and not refusal else None

    def reserve(self, device: torch.device) -> None:
        """Shows the scratch to vLLM, in the pass in which it measures the memory left for the cache."""
        if not self.reason and device.type == "cuda":
            torch.empty(self._scratch_bytes, dtype=torch.uint8, device=device)

    def attend(
        self, layer: Layer, rows: Sequence[SampledRow], query: Tensor, view: Callable[[], KVView], output: Tensor
    ) -> None:
        """Writes attention for those rows into `output`."""
        if layer.name in self._cold and not torch.cuda.is_current_stream_capturing():
            self._cold.remove(layer.name)
            self._warm_up(layer, query, view())
        for row in rows:
            self._attend(layer, row, query, view(), output)

    def _warm_up(self, layer: Layer, query: Tensor, view: KVView) -> None:
        """Compiles the kernels, on spare pages. Otherwise all requests would wait for the first long one."""
        start, count = prefill.DENSE_START - constants.CHUNK, (prefill.LEAST_CHUNKS + 1) * constants.CHUNK
        row = SampledRow(0, slice(None), Span(start, start + count, prefill.LEAST_PROMPT))
        query, spared = query.new_zeros(count, *query.shape[1:]), tally.spared_on(query.device)
        before, pages = spared.clone(), None if view.pages is None else view.pages.new_zeros(1, view.pages.stride(0))
        self._attend(layer, row, query, replace(view, pages=pages), torch.empty_like(query))
        spared.copy_(before)

    def _attend(self, layer: Layer, row: SampledRow, query: Tensor, view: KVView, output: Tensor) -> None:
        given = layer.impl.given
        sinks = None if given.sinks is None else given.sinks[None]
        query, output = (each[row.tokens].transpose(0, 1)[None] for each in (query, output))
        attention = Attention(query, view, given.scale, cap=given.cap, sink_logits=sinks, output=output)
        self._sampler.attend(attention, row.row, row.span, self._numbers[layer.name])
