"""Sampled prefill in place of one call of SDPA, whose mask and repeated heads are read when it runs."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels import why_unfit
from sfi_compile.kernels.attention import Attention, empty_output, scale_for
from sfi_compile.kernels.common.view import KVView
from sfi_compile.runtime.ops import define
from sfi_compile.runtime.prefill import TOO_SHORT, Sampler, tally
from sfi_compile.runtime.prefill.causal_masks import CausalRow, causal_rows
from sfi_compile.torch_private.tensors import times_written

_KEPT_MASKS = 2  # for full attention and for a window


class SDPA(NamedTuple):
    """The arguments of `scaled_dot_product_attention`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def dense(self) -> Tensor:
        return F.scaled_dot_product_attention(*self[:6], scale=self.scale, enable_gqa=self.enable_gqa)

    def as_autocast(self) -> "SDPA":
        """The same, with Q, K and V cast as autocast would, if it is on."""
        if not torch.is_autocast_enabled(kind := self.query.device.type):
            return self
        query, key, value = (each.to(torch.get_autocast_dtype(kind)) for each in self[:3])
        return self._replace(query=query, key=key, value=value)

    def part(self, row: int, queries: Tensor | slice = slice(None)) -> "SDPA":
        """The same for some of one row's queries."""
        query, key, value = (each[row, None] for each in self[:3])
        mask = self.attn_mask
        if mask is not None:
            mask = mask.expand(len(self.query), 1, self.query.shape[2], -1)[row, None][:, :, queries]
        return self._replace(query=query[:, :, queries], key=key, value=value, attn_mask=mask)


class SampledSDPA:
    """SDPA for one forward pass, whose layers mostly share a mask. It samples each long row."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._read: dict[Any, tuple[Tensor | None, list[CausalRow] | str]] = {}  # each mask is kept, for its address

    def __call__(self, call: SDPA, name: str, layer: int) -> Tensor:
        return _sampled(call, _why_unfit(call) or self._rows(call), self._sampler, name, layer)

    def _rows(self, call: SDPA) -> list[CausalRow] | str:
        mask, length = call.attn_mask, call.key.shape[2]
        geometry = mask is not None and (mask.data_ptr(), mask.shape, mask.stride(), times_written(mask))
        if (key := (geometry, call.is_causal, call.query.shape, length)) not in self._read:
            if len(self._read) == _KEPT_MASKS:
                self._read.clear()
            self._read[key] = mask, causal_rows(mask, call.is_causal, call.query, length)
        return self._read[key][1]


def _sampled(call: SDPA, rows: list[CausalRow] | str, sampler: Sampler, name: str, layer: int) -> Tensor:
    if isinstance(rows, str):
        tally.count(name, rows)
        return call.dense()
    heads = call.key.shape[1]
    if any(row.span.sampled for row in rows):
        heads //= _repeats(call.key, call.value)
    for row in rows:
        tally.count(name, None if row.span.sampled else TOO_SHORT, row.span.products * heads)
    if not any(row.span.sampled for row in rows):
        return call.dense()
    output = empty_output(call.query, call.value.shape[3])
    for number, row in enumerate(rows):
        if not row.span.sampled:
            output[number, None] = call.part(number).dense()
            continue
        _attend(call.part(number), row, heads, sampler, layer, output[number, None])
        output[number, :, row.blind] = 0
        if len(row.repeating):
            output[number, None][:, :, row.repeating] = call.part(number, row.repeating).dense()
    return output


def _attend(call: SDPA, row: CausalRow, heads: int, sampler: Sampler, layer: int, output: Tensor) -> None:
    keys, values = (each[:, :: each.shape[1] // heads][:, :, row.keys] for each in (call.key, call.value))
    query, place = call.query[:, :, row.queries], output[:, :, row.queries] if isinstance(row.queries, slice) else None
    attention = Attention(query, KVView(keys, values), scale_for(query, call.scale), output=place)
    result = sampler.attend(attention, 0, row.span, layer)
    if place is None:
        output[:, :, row.queries] = result


def _why_unfit(call: SDPA) -> str | None:
    query, key, value = call[:3]
    if not all(type(each) is Tensor and each.dim() == 4 and len(each) == len(query) for each in call[:3]):
        return "Q, K and V are not plain tensors with axes for rows, heads, positions and elements"
    if (
        key.shape[1:3] != value.shape[1:3]
        or query.shape[1] % key.shape[1]
        or not query.dtype == key.dtype == value.dtype
    ):
        return "Q, K and V differ in their heads or their dtype"
    if call.attn_mask is not None and type(call.attn_mask) is not Tensor:
        return "the mask is not a plain tensor"
    if call.dropout_p or (torch.is_grad_enabled() and any(each.requires_grad for each in call[:3])):
        return "dropout or gradients are enabled"
    if query.is_cuda and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph is being captured"
    return why_unfit(query.dtype, max(key.shape[3], value.shape[3]), query.device)


def _repeats(keys: Tensor, values: Tensor) -> int:
    """How many times in a row each KV head is given. A model may repeat them only where it has a mask."""
    heads, first = keys.shape[1], keys[:, :, :: max(keys.shape[2] // 64, 1)]
    count = int((first == first[:, :1]).flatten(2).all(2).all(0).cumprod(0).sum())
    if count < 2 or heads % count:
        return 1
    groups = (each.unflatten(1, (-1, count)) for each in (keys, values))
    return count if all(torch.equal(each, each[:, :, :1].expand_as(each)) for each in groups) else 1


def _prefill(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    sink: int,
    limit: float,
    name: str,
    layer: int,
) -> Tensor:
    call = SDPA(query, key, value, mask, 0.0, is_causal, scale, enable_gqa)
    output = SampledSDPA(Sampler(sink, limit))(call, name, layer)
    place = empty_output(query, value.shape[3])  # whose strides a compiler counts on
    return output if output.stride() == place.stride() else place.copy_(output)


prefill = define(
    "prefill(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale, bool enable_gqa, "
    "int sink, float limit, str name, int layer) -> Tensor",
    _prefill,
    lambda query, key, value, *others: empty_output(query, value.shape[3]),
)
