"""Takes attention out of a running model, as a call of SDPA or as a softmax between two products."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sfi_compile.models.refusals import Unsupported

_PRODUCTS = ("matmul", "bmm", "baddbmm")
_SCALINGS = {"mul": 1, "rmul": 1, "imul": 1, "div": -1, "truediv": -1, "itruediv": -1}
_MASKINGS = ("add", "radd", "iadd", "where", "masked_fill", "max", "maximum")
_NEUTRAL = ("to", "type", "type_as", "float", "view", "reshape", "contiguous")
_AFTER_SOFTMAX = (*_NEUTRAL, "dropout", "getitem")


@dataclass
class Reading:
    """One attention, with its operands as the model gave them."""

    query: Tensor
    key: Tensor
    scale: float | None
    value: Any = None
    mask: Tensor | None = None  # where it is spelled out, what the softmax gets if all products are 0
    is_causal: bool = False
    is_spelled_out: bool = False
    cap: float | None = None
    sink_logits: Tensor | None = None  # [B, H, W, 1]


class Server(Protocol):
    def scores_device(self, left: Tensor, right: Tensor) -> torch.device | None:
        """Where the model may work on scores that nothing will read, if that product begins an attention."""

    def tokens_between(self, start: Any, stop: Any) -> int | None:
        """How many tokens there are, if that range is their positions, from a length that is a tensor."""

    def attend(self, reading: Reading) -> Tensor: ...


class Reader(TorchFunctionMode):
    """Follows one forward pass's scores from op to op, and refuses any op that it does not know."""

    def __init__(self, server: Server, follows_products: bool) -> None:
        self._server, self._follows_products = server, follows_products
        self._open: Any = None  # the reading whose second product is still to come
        self._scores: Any = None
        self._peaks: Any = None  # their maximum, which may be subtracted
        self._factor, self._is_past_softmax = 1.0, False

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            return self._sdpa(*args, **kwargs)
        if function is torch.arange and len(args) == 2 and (count := self._server.tokens_between(*args)) is not None:
            return torch.arange(count, **kwargs) + args[0]  # whose size a compiler can see
        if function is Tensor.unflatten:  # Under a mode, torch 2.11 cannot trace the method.
            function = torch.unflatten
        if not self._follows_products:
            return function(*args, **kwargs)
        name = _name_of(function)
        if name in _PRODUCTS and len(args) == 2 + (name == "baddbmm"):
            if self._is_past_softmax:
                return self._finish(*args[-2:])
            if (device := self._server.scores_device(*args[-2:])) is not None:
                scores = self._begin(args[-2], args[-1], kwargs.get("alpha", 1.0), device)
                is_added = name == "baddbmm" and kwargs.get("beta") != 0
                return self._follow("add", torch.add, (scores, args[0]), {}) if is_added else scores
        if self._open is not None and args:
            operands = args[0] if name == "cat" else args
            if any(each is self._scores for each in operands):
                return self._follow(name, function, args, kwargs)
        return function(*args, **kwargs)

    def _sdpa(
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
        if dropout_p:
            raise Unsupported("its attention has dropout")
        output = self._server.attend(Reading(query, key, scale, value, attn_mask, is_causal))
        return output.reshape(*query.shape[:-1], -1)

    def _begin(self, query: Tensor, keys: Tensor, factor: float, device: torch.device) -> Tensor:
        self._open, self._factor = Reading(query, keys.transpose(-1, -2), None, is_spelled_out=True), factor
        self._scores = torch.zeros(*query.shape[:-1], keys.shape[-1], dtype=query.dtype, device=device)
        return self._scores

    def _follow(self, name: str, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        reading, other = self._open, args[1] if len(args) > 1 else None
        if name == "cat":
            reading.sink_logits = _sink_logits(args[0], self._scores, reading.sink_logits)
        if self._scores.is_meta:
            args, kwargs = _on_meta(args), {key: _on_meta(each) for key, each in kwargs.items()}
        result = function(*args, **kwargs)
        if not isinstance(result, Tensor) and name != "max":
            return result
        if self._is_past_softmax:
            if name not in _AFTER_SOFTMAX:
                raise _unknown(name)
        elif name in ("max", "amax") and not isinstance(other, Tensor):
            self._peaks = result if name == "amax" else result.values
            return result
        elif name in _SCALINGS and isinstance(other, int | float) and reading.sink_logits is None:
            self._factor = self._factor * other if _SCALINGS[name] > 0 else self._factor / other
        elif name == "tanh" and reading.scale is None:
            reading.scale, self._factor = self._factor, 1.0
        elif name == "softmax" and kwargs.get("dim", other) in (-1, result.dim() - 1):
            self._note_softmax(reading)
        elif name == "sub" and self._peaks is not None and other is not None and other.shape == self._peaks.shape:
            self._peaks = None
        elif name not in (*_NEUTRAL, "cat") and not (name in _MASKINGS and isinstance(other, Tensor)):
            raise _unknown(name)
        self._scores = result
        return result

    def _note_softmax(self, reading: Reading) -> None:
        if reading.scale is None:
            reading.scale = self._factor
        else:
            reading.scale, reading.cap = reading.scale * self._factor, self._factor
        reading.mask, self._is_past_softmax = self._scores, True

    def _finish(self, weights: Tensor, values: Tensor) -> Tensor:
        if weights is not self._scores:
            raise _unknown("a step that cannot be followed")
        reading, self._open, self._scores, self._is_past_softmax = self._open, None, None, False
        reading.value = values
        return self._server.attend(reading).reshape(*weights.shape[:-1], -1)


@torch.compiler.assume_constant_result
def _name_of(function: Any) -> str:
    return getattr(function, "__name__", "").strip("_")


def _sink_logits(joined: Any, scores: Tensor, earlier: Tensor | None) -> Tensor:
    if len(joined) != 2 or joined[0] is not scores or joined[1].shape[-1] != 1 or earlier is not None:
        raise _unknown("cat")
    return joined[1]


def _on_meta(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_on_meta, value))
    return value.to("meta") if isinstance(value, Tensor) else value


def _unknown(step: str) -> Unsupported:
    return Unsupported(f"its attention scores go through {step}")
