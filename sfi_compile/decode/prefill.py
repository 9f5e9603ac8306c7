"""Prefill in chunks, with no mask and no repeated K or V.

The model is shown each chunk as if it were a whole prompt, so it builds no mask and calls causal SDPA on the chunk
alone. That call is intercepted, and attention to the row's earlier positions is merged into its result.
"""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode

from sfi_compile.checks import first_line
from sfi_compile.decode.cache import Cache, CacheView
from sfi_compile.decode.log_sums import attention_with_log_sums
from sfi_compile.decode.models import Decoder, Unsupported

CHUNK = 8192  # tokens a forward pass
_OTHER_ATTENTION = "its attention is not one causal SDPA call on the K and V that it caches"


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
            kept_logits = _feed(decoder, _Chunk(cache, rows, start, decoder.layers), chunk, keep)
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


def _feed(decoder: Decoder, chunk: "_Chunk", tokens: Tensor, keep: Tensor) -> Tensor:
    positions = torch.arange(chunk.start, chunk.start + tokens.shape[1], device=tokens.device).expand_as(tokens)
    try:
        with _Intercept(chunk.attend):
            logits = decoder.logits(tokens, positions, None, chunk, keep)
    except (AttributeError, TypeError) as error:
        raise Unsupported(f"its forward fails on the cache and inputs of the loop ({first_line(error)})") from error
    if chunk.pending is not None or not chunk.written:
        raise Unsupported(_OTHER_ATTENTION)
    return logits


class _Intercept(TorchFunctionMode):
    def __init__(self, attend: Callable[..., Tensor]) -> None:
        self._attend = attend

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return (self._attend if function is F.scaled_dot_product_attention else function)(*args, **(kwargs or {}))


class _NoLength:
    """Like None, but computing with it names the cause."""

    def __bool__(self) -> bool:
        return False

    def _refuse(self, *other: Any) -> NoReturn:
        raise Unsupported("it asks the cache for one length for all rows, but each row has its own")

    __add__ = __radd__ = __sub__ = __rsub__ = __mod__ = __floordiv__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


class _Chunk(CacheView):
    def __init__(self, cache: Cache, rows: slice, start: int, layers: int) -> None:
        super().__init__(layers)
        self._cache, self._rows, self.start = cache, rows, start
        self.written = 0  # layers
        self.pending: tuple[Tensor, Tensor] | None = None  # written, and not yet attended to

    def get_seq_length(self, *layer: Any) -> _NoLength:
        return _NoLength()

    def get_query_offset(self, *layer: Any) -> int:
        return 0

    def get_mask_sizes(self, query_length: int, *layer: Any) -> tuple[int, int]:
        return query_length, 0

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.check_layer(layer, self.written)
        _check_autocast(keys, values)
        if self.pending is not None or keys.dim() != 4 or (keys.shape, keys.dtype) != (values.shape, values.dtype):
            raise Unsupported(_OTHER_ATTENTION)
        for stored, new in zip(self._cache.layer(layer, keys, values), (keys, values), strict=True):
            stored[self._rows, :, self.start : self.start + new.shape[2]] = new
        self.written, self.pending = layer + 1, (keys, values)
        return self.pending

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        is_cached = self.pending is not None and key is self.pending[0] and value is self.pending[1]
        if not is_cached or attn_mask is not None or dropout_p or is_causal != (query.shape[2] > 1):
            raise Unsupported(_OTHER_ATTENTION)
        _check_autocast(query, key)
        self.pending = None
        own, own_log_sums = _causal(query, key, value, scale)
        if not self.start:
            return own
        stored = (self._cache.keys, self._cache.values)
        earlier_keys, earlier_values = (each[self.written - 1][self._rows, :, : self.start] for each in stored)
        # With no mask, a group's query heads can pose as more query tokens of one head.
        folded = query.reshape(*key.shape[:2], -1, query.shape[3])
        is_large = query.shape[2] == CHUNK
        earlier, log_sums = attention_with_log_sums(folded, earlier_keys, earlier_values, False, scale, is_large)
        share = (log_sums.reshape_as(own_log_sums) - own_log_sums).sigmoid()[..., None]
        return own.float().lerp_(earlier.reshape_as(own).float(), share).to(query.dtype)


def _check_autocast(first: Tensor, second: Tensor) -> None:
    if first.dtype != second.dtype and torch.is_autocast_enabled(first.device.type):
        raise Unsupported("under torch.autocast, its Q, K and V differ in dtype", "Turn autocast off, or use")


def _causal(query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    """Each KV head becomes a batch row whose query heads all view it. Not every kernel takes grouped queries."""
    grouped = query.unflatten(1, (keys.shape[1], -1)).flatten(0, 1)
    keys, values = (each.flatten(0, 1)[:, None].expand_as(grouped) for each in (keys, values))
    output, log_sums = attention_with_log_sums(grouped, keys, values, True, scale, False)
    return output.reshape_as(query), log_sums.reshape(query.shape[:3])
