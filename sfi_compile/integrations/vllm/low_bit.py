"""A low-bit cache in vLLM: which layers get codes, their edges, and the rows that feed more than a step does.

Those rows are widened into a scratch cache, a few at a time, for vLLM's dense attention or a sampled prefill.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sfi_compile import kernels
from sfi_compile.config import Config
from sfi_compile.integrations.vllm import private
from sfi_compile.integrations.vllm.prefill import SampledRow
from sfi_compile.integrations.vllm.private import Engine, Layer
from sfi_compile.integrations.vllm.private.runner import Scheduled
from sfi_compile.kernels import low_bit
from sfi_compile.kernels.common.step import BLOCK, Batch
from sfi_compile.kernels.common.view import KVView

_LEAST_SCRATCH = 4  # times the tokens of a step, so that short prompts go together


def key_bits_of(engine: Engine, config: Config, layers: Sequence[Layer]) -> dict[str, int]:
    """The layers that get codes, by name. Each says which `kv_cache_dtype` it was built with."""
    shared = {name for layer in layers if layer.shares_cache_of for name in (layer.name, layer.shares_cache_of)}
    chosen, has_whole_blocks = {}, (engine.named_block_size or 0) % BLOCK == 0
    for layer in layers:
        named, size = layer.impl.named_cache_dtype, layer.impl.head_size
        is_left_to_us = named == engine.cache_dtype == "auto" and has_whole_blocks and not engine.is_exact
        dtype = config.cache_dtype_on(layer.device.type) if is_left_to_us else named
        is_own = layer.name not in shared and not layer.writes_own_cache
        is_plain = is_own and not (engine.oddity or layer.oddity or layer.slides or engine.has_bidirectional_parts)
        is_fit = size == layer.value_size <= low_bit.WIDEST_HEAD and not kernels.why_unfit(
            layer.dtypes[0], size, layer.device
        )
        if dtype in low_bit.KEY_BITS and is_plain and is_fit:
            chosen[layer.name] = low_bit.KEY_BITS[dtype]
    reason = "exact mode needs the model's own K and V" if engine.is_exact else config.why_no_codes
    if engine.cache_dtype in low_bit.KEY_BITS and (reason or not chosen):
        reason = reason or "no layer has plain causal attention to a cache of its own"
        raise ValueError(f"Cannot use --kv-cache-dtype {engine.cache_dtype}: {reason}.")
    if chosen and engine.connectors and engine.has_dummy_weights:
        problem = "With a KV connector, a low-bit cache keeps the balance of its first weights"
        raise ValueError(f"{problem}. Leave out --load-format dummy, or name the model's dtype in --kv-cache-dtype.")
    return chosen


class Group(NamedTuple):
    """Adjacent rows that are widened together."""

    rows: slice  # of vLLM's
    tokens: slice
    batch: Batch
    offsets: Tensor  # [rows + 1]: of each row's tokens, among the group's
    pages: Tensor  # in the scratch
    longest: int
    width: int  # the most tokens of a row
    is_turn: bool  # its only row is stored, but not widened
    lost: Batch | None  # the rows that begin with a prefix hit, and so have no edges
    sampled: SampledRow | None  # its only row, if that is sampled


class CodedLayers:
    """What the coded layers keep outside vLLM's pages."""

    def __init__(self, engine: Engine, layers: list[Layer]) -> None:
        self._device, self._kernels = layers[0].device, kernels.kernels_for(layers[0].device)
        self._blocks = -(-max(engine.longest, _LEAST_SCRATCH * engine.most_tokens) // BLOCK)
        self._scratch: dict[tuple[Any, ...], Tensor] = {}
        self.edges: dict[str, Tensor] = {}
        places = low_bit.SINK + low_bit.NEWEST + engine.most_drafts  # a rejected draft must not push any out
        if readers := [each.name for each in engine.layers if each.shares_cache_of in {own.name for own in layers}]:
            raise ValueError(f"{readers[0]} cannot read a low-bit cache. Name the model's dtype in --kv-cache-dtype.")
        for layer in layers:
            heads, size, dtype = form = _form_of(layer)
            self.edges[layer.name] = torch.zeros(2, engine.slots, heads, places, size, dtype=dtype, device=self._device)
            if form not in self._scratch:
                self._scratch[form] = self.edges[layer.name].new_zeros(self._blocks, BLOCK, heads, 2 * size)
        self._is_cold = True

    def groups(self, step: Scheduled, is_left: np.ndarray, turns: np.ndarray, sampled: list[SampledRow]) -> list[Group]:
        """The rows that are left by decoding. Each of the `turns` and of the `sampled` has a group of its own."""
        by_row = {each.row: each for each in sampled}
        runs = self._runs(step, is_left, {*by_row, *turns.tolist()})
        groups = [self._group(step, rows, rows.start in turns, by_row.get(rows.start)) for rows in runs]
        self._is_cold &= not groups
        return groups

    def _runs(self, step: Scheduled, is_left: np.ndarray, lone: set[int]) -> Iterator[slice]:
        first, used = 0, 0
        for row, length in enumerate(step.most_lengths.tolist()):
            blocks = -(-length // BLOCK)
            if used and (not is_left[row] or row in lone or first in lone or used + blocks > self._blocks):
                yield slice(first, row)
                used = 0
            if is_left[row]:
                first, used = first if used else row, used + blocks
        if used:
            yield slice(first, len(step.slots))

    def _group(self, step: Scheduled, rows: slice, is_turn: bool, sampled: SampledRow | None) -> Group:
        counts, lengths, starts = step.counts[rows], step.most_lengths[rows], step.starts[rows.start : rows.stop + 1]
        has_hit, blocks = step.has_joined[rows] & (lengths > counts), -(-lengths // BLOCK)
        pages = np.minimum(
            (blocks.cumsum() - blocks)[:, None] + np.arange(-(-blocks.max() // 16) * 16), self._blocks - 1
        )
        slots, queries, is_new, offsets, table = (
            private.uploaded(each, self._device)
            for each in (step.slots[rows], counts, has_hit, starts - starts[0], pages)
        )
        batch = Batch(slots, step.lengths[rows].clone(), is_new=is_new, queries=queries)
        # The first step compiles that kernel too, or all requests would wait for the first hit.
        lost = batch._replace(lengths=batch.lengths * is_new) if has_hit.any() or self._is_cold else None
        tokens = slice(int(starts[0]), int(starts[-1]))
        return Group(rows, tokens, batch, offsets, table, int(lengths.max()), int(counts.max()), is_turn, lost, sampled)

    def widened(
        self, layer: Layer, groups: Sequence[Group], keys: Tensor, values: Tensor, view: Callable[[slice], KVView]
    ) -> Iterator[tuple[Group, Tensor]]:
        """Stores the groups' K and V, and yields each but the turns with the scratch that holds it."""
        scratch, work = self._scratch[_form_of(layer)].transpose(1, 2), []
        # All are stored first, since a row can hit pages that another fills in the same step.
        for group in groups:
            pair = (each[group.tokens].transpose(0, 1).expand(len(group.pages), -1, -1, -1) for each in (keys, values))
            work.append((group, own := view(group.rows), new := KVView(next(pair), next(pair))))
            self._kernels.encode(own, new, group.batch, group.width, group.offsets)
        for group, own, new in work:
            if group.lost is not None:
                self._kernels.restore_edges(own, group.lost, has_sink=False)
            if group.is_turn:
                continue
            wide_keys, wide_values = scratch.chunk(2, 3)
            self._kernels.widen(
                own, new, KVView(wide_keys, wide_values, group.pages), group.batch, group.longest, group.offsets
            )
            yield group, scratch

    def lone_row(self, layer: Layer) -> KVView:
        """The scratch as one row, which is what a sampled row's group is. Prefill is faster with no page table."""
        keys, values = self._scratch[_form_of(layer)].flatten(0, 1).transpose(0, 1)[None].chunk(2, 3)
        return KVView(keys, values)


def _form_of(layer: Layer) -> tuple[int, int, torch.dtype]:
    return *layer.heads_and_size, layer.dtypes[0]
