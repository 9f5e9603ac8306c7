"""Attention in one forward pass of prefill, with no repeated K or V.

A chunk attends causally to itself, and attention to the row's earlier positions is merged in by log-sum-exp. Only a
window that moves within the chunk needs a mask. A sampled layer first stores its K and V, and reads all from the cache.
A low-bit layer is widened for the one call.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sfi_compile.decode.kv_cache.cache import Cache
from sfi_compile.decode.kv_cache.page_table import PAGE
from sfi_compile.decode.kv_cache.writer import Writer
from sfi_compile.decode.prefill.log_sums import attention_with_log_sums
from sfi_compile.kernels.attention import Attention, empty_output, scale_for
from sfi_compile.models.probe.spec import Expansion, ModelSpec, Store
from sfi_compile.runtime.prefill import Sampler, Span
from sfi_compile.torch_private.tensors import cudnn_attention_with_log_sums

_Pair = tuple[Tensor, Tensor]
_MASKED_QUERIES = 1024  # at a time
_MASK_ALIGNMENT = 16
_LARGE = 8192  # tokens, from which on the same shapes come often enough for cuDNN
_LARGE_IF_LONG = 2048  # in a long prompt, whose last pass gains more than cuDNN takes to plan it


class Sampling(NamedTuple):
    """What a pass of one row samples."""

    sampler: Sampler
    span: Span
    sites: frozenset[int]


class Chunk:
    """One pass's attention, for rows that hold `start` positions. In pages, they must be the same ones."""

    sampling: Sampling | None = None
    last_token_only: int | None = None  # the site whose other results nothing reads
    fused: Callable[[Callable[..., Tensor]], Callable[..., Tensor]] | None = None  # if it is worth compiling for

    def __init__(self, spec: ModelSpec, cache: Cache, rows: slice, start: int, is_token: Tensor) -> None:
        self._spec, self._cache, self._rows, self._start = spec, cache, rows, start
        self._writer, self._written = Writer(cache, rows, start, is_token), set[int]()
        self._stop, self._masks = start + is_token.shape[1], dict[tuple, Tensor]()
        ends = torch.tensor([start, self._stop - 1], device="cpu")
        self._oldest_seen = {store: store.oldest_seen(ends).tolist() for store in set(spec.stores)}

    def attend(
        self,
        site: int,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float | None,
        cap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        number = self._spec.sites[site].store
        if self.sampling is not None and site in self.sampling.sites and site != self.last_token_only:
            self._write(number, keys, values)
            view, row = replace(self._writer.views[number], pages=self._writer.pages), 0
            if view.codes is not None:
                view = self._writer.widened(number, keys, values)
            elif view.pages is None:
                row = self._rows.start
            sinks = None if sinks is None else sinks.contiguous()
            attention = Attention(query, view, scale_for(query, scale), cap=cap, sink_logits=sinks)
            return self.sampling.sampler.attend(attention, row, self.sampling.span, self._spec.sites[site].number)
        if site == self.last_token_only:
            output = empty_output(query, values.shape[3]).zero_()
            output[:, :, -1:] = self._attend_densely(site, query[:, :, -1:], keys, values, scale, cap, sinks)
        else:
            output = self._attend_densely(site, query, keys, values, scale, cap, sinks)
        # Until its last reader, a ring must keep what it held.
        if site == self._spec.last_readers[number]:
            self._write(number, keys, values)
        return output

    def _write(self, store: int, keys: Tensor, values: Tensor) -> None:
        if store not in self._written:
            self._written.add(store)
            self._writer.write(store, keys, values)

    def _attend_densely(
        self,
        site: int,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float | None,
        cap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        number, expansion = self._spec.sites[site].store, self._spec.expansions[site]
        store, terms = self._spec.stores[number], (scale, cap)
        first, last = self._oldest_seen[store]
        own, earlier = _expanded((keys, values), expansion), None
        if first < self._start:
            earlier = _expanded(self._earlier(number, keys, values, first), expansion)
        if first < last:
            if earlier is not None:
                own = torch.cat([earlier[0], own[0]], 2), torch.cat([earlier[1], own[1]], 2)
            output, log_sums = self._in_moving_window(store, first, query, *own, *terms)
        else:
            output, log_sums = self._on_own(query, *own, *terms)
            if earlier is not None:
                large = self._large(query, *earlier, False, *terms)
                before, their_log_sums = large or _unmasked(query, *earlier, *terms)
                merged = self.fused(_merged) if self.fused and query.shape[2] > 1 else _merged
                output = merged(output, before, their_log_sums - log_sums)
                log_sums = log_sums if sinks is None else log_sums.logaddexp(their_log_sums)
        if sinks is not None:
            output = output * (log_sums - sinks[..., None]).sigmoid()[..., None]
        return output.to(query.dtype)

    def _on_own(self, query: Tensor, keys: Tensor, values: Tensor, *terms: float | None) -> _Pair:
        """Attention to the pass's own positions, for all of its tokens or for the last."""
        if query.shape[2] < keys.shape[2]:
            return _unmasked(query, keys, values, *terms)
        large = self._large(query, keys, values, True, *terms) if self.fused else None
        return large or _grouped(query, keys, values, None, *terms)

    def _large(
        self, query: Tensor, keys: Tensor, values: Tensor, is_causal: bool, scale: float | None, cap: float | None
    ) -> _Pair | None:
        if cap or len(query) != len(keys) or query.shape[2] < (_LARGE_IF_LONG if self.fused else _LARGE):
            return None
        return cudnn_attention_with_log_sums(query, keys, values, is_causal, scale)

    def _earlier(self, number: int, keys: Tensor, values: Tensor, first: int) -> list[Tensor]:
        """The store's K and V before this pass's, from position `first` on."""
        view, pages = self._writer.views[number], self._writer.pages
        if view.codes is not None:
            self._write(number, keys, values)
            wide = self._writer.widened(number, keys, values)
            return [each[:, :, : self._start] for each in (wide.keys, wide.values)]
        pair = view.keys, view.values
        if self._spec.stores[number].window:
            places = torch.arange(first, self._start, device=keys.device) % view.page
            return [each[self._rows].index_select(2, places) for each in pair]
        if pages is not None:
            own = pages[0, : -(-self._start // PAGE)]
            return [each.transpose(0, 1)[:, own].flatten(1, 2)[None, :, : self._start] for each in pair]
        return [each[self._rows, :, : self._start] for each in pair]

    def _in_moving_window(
        self, store: Store, first: int, query: Tensor, keys: Tensor, values: Tensor, *terms: float | None
    ) -> tuple[Tensor, Tensor]:
        """Masked attention, a few queries at a time. K and V begin at position `first`."""
        results = []
        for begin in range(self._start, self._stop, _MASKED_QUERIES):
            end = min(begin + _MASKED_QUERIES, self._stop)
            if (key := (store.window, store.is_chunked, begin)) not in self._masks:
                self._masks[key] = _mask(store, begin, end, query)
            seen = slice(end - first - self._masks[key].shape[1], end - first)
            own = slice(begin - self._start, end - self._start)
            results.append(_grouped(query[:, :, own], keys[:, :, seen], values[:, :, seen], self._masks[key], *terms))
        outputs, log_sums = zip(*results, strict=True)
        return torch.cat(outputs, 2), torch.cat(log_sums, 2)


def _expanded(pair: Sequence[Tensor], expansion: Expansion | None) -> _Pair:
    if expansion is None:
        return pair[0], pair[1]
    keys, values = (torch.einsum("btr,hrd->bhtd", pair[each][:, 0], expansion[each]) for each in range(2))
    return keys, values


def _mask(store: Store, begin: int, end: int, like: Tensor) -> Tensor:
    """The mask for the queries at those positions, over the keys from the oldest that any sees."""
    oldest = int(store.oldest_seen(torch.tensor(begin, device="cpu")))
    queries = torch.arange(begin, end, device=like.device)[:, None]
    keys = torch.arange(oldest, end + (oldest - end) % _MASK_ALIGNMENT, device=like.device)
    is_hidden = (keys > queries) | (keys < store.oldest_seen(queries))
    return like.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)[:, : end - oldest]


def _merged(output: Tensor, other: Tensor, log_ratios: Tensor) -> Tensor:
    wide = torch.promote_types(output.dtype, torch.float32)
    return output.to(wide).lerp(other.to(wide), log_ratios.sigmoid()[..., None].to(wide)).to(output.dtype)


def _grouped(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float | None, cap: float | None
) -> tuple[Tensor, Tensor]:
    """Causal or masked attention. Each KV head becomes a batch row, since not every kernel takes grouped queries."""
    grouped = query.unflatten(1, (keys.shape[1], -1)).flatten(0, 1)
    keys, values = (each.flatten(0, 1)[:, None].expand(-1, grouped.shape[1], -1, -1) for each in (keys, values))
    output, log_sums = attention_with_log_sums(grouped, keys, values, mask is None, scale, mask=mask, cap=cap)
    return output.reshape(*query.shape[:3], -1), log_sums.reshape(query.shape[:3])


def _unmasked(
    query: Tensor, keys: Tensor, values: Tensor, scale: float | None, cap: float | None
) -> tuple[Tensor, Tensor]:
    """Attention to all keys. A group's heads pose as more tokens of one head, as do all rows if K and V have one."""
    (rows, query_heads, width, size), (own_rows, heads) = query.shape, keys.shape[:2]
    folded = query.reshape(own_rows, rows // own_rows, heads, -1, size).transpose(1, 2).flatten(2, 3)
    output, log_sums = attention_with_log_sums(folded, keys, values, False, scale, cap=cap)
    output, log_sums = (each.unflatten(2, (rows // own_rows, -1)).transpose(1, 2) for each in (output, log_sums))
    return output.reshape(rows, query_heads, width, -1), log_sums.reshape(rows, query_heads, width)
