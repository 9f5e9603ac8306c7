"""Prefill in chunks, with no mask and no repeated K or V.

A chunk attends causally to itself, and attention to the row's earlier positions is merged in by log-sum-exp.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sfi_compile.checks import first_line
from sfi_compile.decode.cache import Cache
from sfi_compile.decode.log_sums import attention_with_log_sums
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.refusals import Unsupported

CHUNK = 8192  # tokens a forward pass


def feed_prompts(decoder: Decoder, cache: Cache, prompts: list[Tensor]) -> Tensor:
    """Feed what the cache does not hold of each prompt. Returns the logits after them, [rows, vocabulary]."""
    logits = []
    for rows in _row_groups(cache, prompts):
        first = len(cache.held[rows.start])
        # Padding on the right is harmless: no real token attends to it, and the loop writes over it.
        tokens = pad_sequence(prompts[rows], batch_first=True).to(decoder.device)
        for start in range(first, tokens.shape[1], CHUNK):
            chunk = tokens[:, start : start + CHUNK]
            ends = torch.tensor([min(len(prompt) - start, CHUNK) - 1 for prompt in prompts[rows]])
            keep, places = (each.to(decoder.device) for each in ends.unique(return_inverse=True))
            kept_logits = _feed(decoder, cache, chunk, rows, start, keep)
        logits.append(kept_logits[torch.arange(len(places), device=decoder.device), places])
        for row in range(rows.start, rows.stop):
            cache.extend(row, prompts[row], densely=True)
    return torch.cat(logits)


def _row_groups(cache: Cache, prompts: list[Tensor]) -> Iterator[slice]:
    """Neighbours that start at the same position go together, while they fit in one chunk."""
    start = 0
    for stop in range(1, len(prompts) + 1):
        first, widened = len(cache.held[start]), prompts[start : stop + 1]
        fits = len(widened) * (max(map(len, widened)) - first) <= CHUNK
        if stop == len(prompts) or len(cache.held[stop]) != first or not fits:
            yield slice(start, stop)
            start = stop


def _feed(decoder: Decoder, cache: Cache, tokens: Tensor, rows: slice, start: int, keep: Tensor) -> Tensor:
    def attend(layer: int, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        stored = [each[rows] for each in cache.layer(layer, query, keys, decoder.running_layer)]
        for each, new in zip(stored, (keys, values), strict=True):
            each[:, :, start : start + new.shape[2]] = new
        own, own_log_sums = _causal(query, keys, values, scale)
        if not start:
            return own
        # With no mask, a group's query heads can pose as more query tokens of one head.
        folded, is_large = query.reshape(*keys.shape[:2], -1, query.shape[3]), query.shape[2] == CHUNK
        earlier_keys, earlier_values = (each[:, :, :start] for each in stored)
        earlier, log_sums = attention_with_log_sums(folded, earlier_keys, earlier_values, False, scale, is_large)
        share = (log_sums.reshape_as(own_log_sums) - own_log_sums).sigmoid()[..., None]
        return own.float().lerp_(earlier.reshape_as(own).float(), share).to(query.dtype)

    positions = torch.arange(start, start + tokens.shape[1], device=tokens.device).expand_as(tokens)
    try:
        return decoder.logits(tokens, positions, attend, keep)
    except (AttributeError, TypeError) as error:
        raise Unsupported(f"its forward fails on the cache and inputs of the loop ({first_line(error)})") from error


def _causal(query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    """Each KV head becomes a batch row whose query heads all view it. Not every kernel takes grouped queries."""
    grouped = query.unflatten(1, (keys.shape[1], -1)).flatten(0, 1)
    keys, values = (each.flatten(0, 1)[:, None].expand_as(grouped) for each in (keys, values))
    output, log_sums = attention_with_log_sums(grouped, keys, values, True, scale, False)
    return output.reshape_as(query), log_sums.reshape(query.shape[:3])
