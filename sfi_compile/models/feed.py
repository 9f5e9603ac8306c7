"""The one way in which the decode loop reaches a model's attention: in prefill, in a step and in a verifying pass.

The model is shown its tokens as if they were a whole prompt. Its cache hands each layer's K and V straight back, and
the SDPA call on them goes to the loop instead, which stores them and attends to the earlier positions too.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sfi_compile.models.refusals import Unsupported

# Takes the layer's number, its query, the tokens' own K and V, and the scale.
Attend = Callable[[int, Tensor, Tensor, Tensor, float | None], Tensor]
_OTHER_ATTENTION = "its attention is not one causal SDPA call on the K and V that it caches"


class _NoLength:
    """Rows differ in length. Some models ask anyway, so this is like None, but computing with it names the cause."""

    def __bool__(self) -> bool:
        return False

    def _refuse(self, *other: Any) -> NoReturn:
        raise Unsupported("it asks the cache for one length for all rows, but each row has its own")

    __add__ = __radd__ = __sub__ = __rsub__ = __mod__ = __floordiv__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


class Feed(TorchFunctionMode):
    """For one forward pass. It is also the part of transformers' cache interface that the model sees."""

    is_compileable = False

    def __init__(self, layers: int, attend: Attend) -> None:
        self.is_sliding, self._attend = [False] * layers, attend
        self._written = 0  # layers
        self._pending: tuple[Tensor, Tensor] | None = None  # written, and not yet attended to

    def get_seq_length(self, *layer: Any) -> _NoLength:
        return _NoLength()

    def get_query_offset(self, *layer: Any) -> int:
        return 0

    def get_mask_sizes(self, query_length: int, *layer: Any) -> tuple[int, int]:
        return query_length, 0

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if layer != self._written:
            raise Unsupported("its layers do not each write the cache once, in order")
        _check_autocast(keys, values)
        if self._pending is not None or keys.dim() != 4 or keys.shape != values.shape or keys.dtype != values.dtype:
            raise Unsupported(_OTHER_ATTENTION)
        self._written, self._pending = layer + 1, (keys, values)
        return keys, values

    def check_finished(self) -> None:
        if self._pending is not None or not self._written:
            raise Unsupported(_OTHER_ATTENTION)

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return (self._sdpa if function is F.scaled_dot_product_attention else function)(*args, **(kwargs or {}))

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
        if self._pending is None or dropout_p:
            raise Unsupported(_OTHER_ATTENTION)
        (keys, values), self._pending = self._pending, None
        # When it is traced, transformers needs a mask and repeats K and V. So prefill's checks stand for the steps too.
        is_plain = key is keys and value is values and attn_mask is None and is_causal == (query.shape[2] > 1)
        if not is_plain and not torch.compiler.is_compiling():
            raise Unsupported(_OTHER_ATTENTION)
        _check_autocast(query, keys)
        return self._attend(self._written - 1, query, keys, values, scale)


def _check_autocast(first: Tensor, second: Tensor) -> None:
    if first.dtype != second.dtype and torch.is_autocast_enabled(first.device.type):
        raise Unsupported("under torch.autocast, its Q, K and V differ in dtype", "Turn autocast off, or use")
