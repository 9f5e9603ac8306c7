"""Feeds prompts into a cache, in chunks."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sfi_compile.backend.lowering import uses_inductor
from sfi_compile.config import Config
from sfi_compile.decode.kv_cache.cache import Cache
from sfi_compile.decode.kv_cache.writer import Writer
from sfi_compile.decode.monitor import Monitor
from sfi_compile.decode.prefill import fusion
from sfi_compile.decode.prefill.chunk import Chunk, Sampling
from sfi_compile.decode.prefill.sampling import SampledLayers
from sfi_compile.decode.prompts import Prompt
from sfi_compile.models.decoder import Decoder, Pass
from sfi_compile.models.features.media import feed_with_media, placeholders_of
from sfi_compile.models.features.recurrent import layers_holding
from sfi_compile.models.refusals import misfit
from sfi_compile.runtime.prefill import Span

CHUNK = 8192  # tokens a forward pass


class Prefill:
    """Feeds a cache whose rows have room for the prompts, and hold nothing but their first positions."""

    around_attention: Callable[[Callable[..., Tensor]], Callable[..., Tensor]] | None = None  # for a clock

    def __init__(
        self,
        decoder: Decoder,
        cache: Cache,
        monitor: Monitor,
        chunk: int | None = None,
        config: Config | None = None,
        exact: bool = False,
    ) -> None:
        """With no `config`, it is dense and uncompiled, and the report does not see it."""
        self._decoder, self._cache, self._monitor, self._chunk = decoder, cache, monitor, chunk or CHUNK
        self._layers = None if config is None else SampledLayers(decoder, config, exact)
        gpu = decoder.device if decoder.device.type == "cuda" else None
        self._compiles = config is not None and uses_inductor(config.compiler, gpu)

    def feed(self, prompts: list[Prompt]) -> Tensor | None:
        """Feeds them, and returns the next logits [rows, V]: None if a row had nothing to feed, or on cancelling."""
        cache, logits = self._cache, {}
        for number, prompt in enumerate(prompts):
            if prompt.cached is not None and cache.rows[number].length < prompt.cached[0][0].shape[2]:
                self._put_cached(number, prompt, prompt.cached)
        counts = [len(prompt) - row.length for prompt, row in zip(prompts, cache.rows, strict=True)]
        self._monitor.expect(sum(counts))
        spans, left_out = defaultdict(list), None
        for rows, start, stops in self._groups(prompts):
            if self._monitor.is_cancelled():
                return None
            cache.unsettle(rows)
            sampling = self._sampling(prompts[rows.start], start, stops[0])
            is_long = len(stops) == 1 and counts[rows.start] >= fusion.LEAST_TOKENS
            is_fused = self._compiles and is_long and stops[0] - start >= fusion.LEAST_WIDTH
            after = self._pass(prompts[rows], rows, start, stops, sampling, self._fusion if is_fused else None)
            left_out = self._fusion.last_token_only if is_fused else left_out
            for number, stop in enumerate(stops, rows.start):
                logits[number] = after[number - rows.start]
                self._note(number, prompts[number].token_keys[:stop], densely=sampling is None)
                spans[number].append(Span(start, stop, len(prompts[number])))
            self._monitor.advance(sum(stops) - start * len(stops), after)
        if self._layers:
            self._layers.count(list(spans.values()), left_out)
        return torch.stack([logits[number] for number in range(len(prompts))]) if len(logits) == len(prompts) else None

    def feed_with_media(self, prompts: list[Prompt], ids: Tensor, mask: Tensor, media: Mapping[str, Any]) -> Tensor:
        """Feeds prompts that have images or the like, all at once and into empty rows."""
        decoder, cache, rows = self._decoder, self._cache, slice(0, len(prompts))
        cache.unsettle(rows)
        layers = layers_holding(cache.states, decoder.spec.cache_layers, has_history=False)
        inputs = ids.to(decoder.device), mask.to(decoder.device), media
        logits, following = feed_with_media(decoder, *inputs, Writer(cache, rows, 0, mask).write, layers)
        for number, (prompt, position) in enumerate(zip(prompts, following.tolist(), strict=True)):
            filled = torch.isin(prompt.ids, prompt.ids.new_tensor(placeholders_of(decoder))).nonzero()
            media_end = int(filled[-1]) + 1 if len(filled) else len(prompt)
            self._note(number, prompt.token_keys, media_end=media_end, shift=position - len(prompt))
        if self._layers:
            self._layers.count_media()
        return logits

    @cached_property
    def _fusion(self) -> fusion.Fusion:
        return fusion.Fusion(self._decoder)

    def _sampling(self, prompt: Prompt, start: int, stop: int) -> Sampling | None:
        return self._layers.sampling(Span(start, stop, len(prompt))) if self._layers else None

    def _groups(self, prompts: list[Prompt]) -> Iterator[tuple[slice, int, list[int]]]:
        """Each pass's rows, start and stops. Neighbours that are alike go together, while they fit in one chunk."""
        rows = self._cache.rows
        for first, prompt in enumerate(prompts):
            while (start := rows[first].length) < len(prompt):
                stops = [self._next_stop(prompt, start)]
                for other in range(first + 1, len(prompts)):
                    if rows[other].length != start or len(prompts[other]) == start:
                        break
                    widened = [*stops, self._next_stop(prompts[other], start)]
                    fits = len(widened) * (max(widened) - start) <= self._chunk
                    if not fits or not self._go_together(prompts, first, other, widened):
                        break
                    stops = widened
                yield slice(first, first + len(stops)), start, stops

    def _next_stop(self, prompt: Prompt, start: int) -> int:
        if not self._decoder.spec.resumes:
            return len(prompt)
        stop = min(start + self._chunk, len(prompt))
        embedded = 0 if prompt.embeddings is None else len(prompt.embeddings)
        if self._decoder.spec.needs_length:  # so it ends before any padding
            jumps = (prompt.columns[start:stop].diff() != 1).nonzero()
            stop = start + int(jumps[0]) + 1 if len(jumps) else stop
        return min(stop, embedded) if start < embedded else stop

    def _go_together(self, prompts: list[Prompt], first: int, other: int, stops: list[int]) -> bool:
        spec, start = self._decoder.spec, self._cache.rows[first].length
        return not (
            (spec.mixers and stops[0] != stops[-1])  # padding would reach their state
            or self._sampling(prompts[first], start, stops[0])
            or self._sampling(prompts[other], start, stops[-1])
            or (spec.needs_length and prompts[first].columns[start] != prompts[other].columns[start])
            or (self._cache.page_table.is_paged and start and not self._hold_the_same(first, other))
        )

    def _hold_the_same(self, first: int, other: int) -> bool:
        """Whether two rows have the same K and V. Equal token keys do not show equal images."""
        ours, theirs = self._cache.rows[first], self._cache.rows[other]
        return not ours.media_end and torch.equal(ours.token_keys, theirs.token_keys)

    def _put_cached(self, number: int, prompt: Prompt, cached: list[tuple[Tensor, Tensor]]) -> None:
        count = cached[0][0].shape[2]
        writer = Writer(self._cache, slice(number, number + 1), 0, torch.ones(1, count, dtype=torch.bool, device="cpu"))
        for store, (keys, values) in enumerate(cached):
            writer.write(store, keys, values)
        self._note(number, prompt.token_keys[:count])

    def _note(self, number: int, token_keys: Tensor, densely: bool = True, **media: Any) -> None:
        rotary = self._decoder.rotary
        self._cache.extend(number, token_keys, densely, regime=rotary.regime(rotary.longest), **media)

    def _pass(
        self,
        prompts: list[Prompt],
        rows: slice,
        start: int,
        stops: list[int],
        sampling: Sampling | None,
        fused: fusion.Fusion | None,
    ) -> Tensor:
        """Runs one pass. Padding on the right is harmless: no real token attends to it, and no row counts it."""
        decoder, cache = self._decoder, self._cache
        spec, device, counts = decoder.spec, decoder.device, torch.tensor(stops, device="cpu") - start

        def padded(parts: Any) -> Tensor:
            own = [each[start:stop] for each, stop in zip(parts, stops, strict=True)]
            return pad_sequence(own, batch_first=True).to(device, non_blocking=device.type == "cuda")

        is_embedded = prompts[0].embeddings is not None and start < len(prompts[0].embeddings)
        fed = padded(prompt.embeddings if is_embedded else prompt.ids for prompt in prompts)
        positions = padded(prompt.positions + row.shift for prompt, row in zip(prompts, cache.rows[rows], strict=True))
        chunk = Chunk(spec, cache, rows, start, torch.arange(fed.shape[1], device="cpu") < counts[:, None])
        chunk.sampling, chunk.fused = sampling, fused.fused if fused else None
        attend = self.around_attention(chunk.attend) if self.around_attention else chunk.attend
        if fused:
            fused.widths[0], chunk.last_token_only = fed.shape[1], fused.last_token_only
        layers = layers_holding([state[rows] for state in cache.states], spec.cache_layers, has_history=start > 0)
        length = int(prompts[0].columns[start]) if spec.needs_length else None
        keep, places = (each.to(device, non_blocking=True) for each in (counts - 1).unique(return_inverse=True))
        try:
            logits = decoder.logits(fed, Pass(positions, attend, layers, length), keep, fused and fused.model)
        except (AttributeError, TypeError) as error:
            raise misfit(error) from error
        return logits[torch.arange(len(places), device=device), places]
