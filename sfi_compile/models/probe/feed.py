"""The one way in which the decode loop reaches a model's attention: in prefill, in a step and in a verifying pass.

The model is shown its tokens as if they were a whole prompt. Its cache hands each layer's K and V straight back, and
the attention on them goes to the loop instead, which stores them and attends to the earlier positions too.

This module imports transformers, so it is itself imported late.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Cache

from sfi_compile.models.probe.reader import Reading
from sfi_compile.models.probe.spec import ModelSpec, StateKey, Store
from sfi_compile.models.probe.visibility import check_mask
from sfi_compile.models.refusals import NeedsLength, Unsupported

OTHER_ATTENTION = "its attention does not read the K and V that it caches, as they are"


class _NoLength:
    """The length of rows that differ in it. Some models ask anyway: it is like None, but using it names the cause."""

    def __bool__(self) -> bool:
        return False

    def _refuse(self, *other: Any) -> NoReturn:
        raise NeedsLength

    __add__ = __radd__ = __sub__ = __rsub__ = __mod__ = __floordiv__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


class BareCache(Cache):
    """A cache whose recurrent layers work as in transformers, and whose attention layers hold nothing."""

    is_compileable = False

    def __init__(self, layers: list[Any], length: int | Tensor | None) -> None:
        self.layers, self._length, self.offloading, self.layer_class_to_replicate = layers, length, False, None

    def __bool__(self) -> bool:
        return True

    def get_seq_length(self, *layer: Any, **named: Any) -> Any:
        return _NoLength() if self._length is None else self._length

    def get_query_offset(self, *layer: Any, **named: Any) -> int:
        return 0

    def get_mask_sizes(self, query_length: int, *layer: Any, **named: Any) -> tuple[int, int]:
        return query_length, 0


class Feed(BareCache):
    """One forward pass's cache. `attend` gets a site's number, its query, the tokens' own K and V, and the terms."""

    def __init__(
        self,
        spec: ModelSpec,
        attend: Callable[..., Tensor],
        layers: list[Any],
        length: int | Tensor | None,
        width: int,
    ) -> None:
        super().__init__(layers, length)
        self._spec, self._attend, self._attended, self._width = spec, attend, 0, width
        self._new: list[Any] = []  # each store's K and V, until its last reader has had them
        self._checked_masks: list[Tensor] = []
        self.history: dict[StateKey, list[Tensor]] = {}  # of recurrent state, after each token of a verifying pass

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        number = len(self._new)
        if self._spec.written_by[number : number + 1] != (layer,):
            raise Unsupported("its layers do not write the cache alike in every pass")
        self._new.append(as_stored(self._spec.stores[number], keys, values))
        return keys, values

    def tokens_between(self, start: Any, stop: Any) -> int | None:
        return self._width if isinstance(start, Tensor) and start is self._length else None

    def scores_device(self, left: Tensor, right: Tensor) -> torch.device | None:
        if self._attended == len(sites := self._spec.sites):
            return None
        site = sites[self._attended]
        if not site.is_spelled_out or site.store >= len(self._new):
            return None
        rows, width = len(self._new[site.store][0]), self._width
        if left.shape[:-2] not in ((rows, site.query_heads), (rows * site.query_heads,)) or right.shape[-1] != width:
            return None
        # A compiler drops the work on them. In prefill they would be large.
        return left.device if torch.compiler.is_compiling() else torch.device("meta")

    def attend(self, reading: Reading) -> Tensor:
        number, sites = self._attended, self._spec.sites
        if number == len(sites) or sites[number].store >= len(self._new):
            raise Unsupported(OTHER_ATTENTION)
        store, self._attended = sites[number].store, number + 1
        keys, values = self._new[store]
        if not reading.is_spelled_out and not torch.compiler.is_compiling():
            self._check_mask(reading, self._spec.stores[store])
        if number == self._spec.last_readers[store]:
            self._new[store] = None
        rows, _, width, _ = keys.shape
        query = reading.query.reshape(rows, -1, width, reading.query.shape[-1]).to(keys.dtype)
        sinks = None if reading.sink_logits is None else reading.sink_logits.reshape(rows, -1, width)[:, :, 0]
        return self._attend(number, query, keys, values, reading.scale, reading.cap, sinks)

    def check_finished(self) -> None:
        if self._attended != len(self._spec.sites):
            raise Unsupported(OTHER_ATTENTION)

    def _check_mask(self, reading: Reading, store: Store) -> None:
        """Checks prefill's mask. It stands for the steps' too, since transformers needs ours when it is traced."""
        if (mask := reading.mask) is None:
            if not reading.is_causal and self._width > 1:
                raise Unsupported("its attention is not causal")
        elif not any(mask is each for each in self._checked_masks):
            check_mask(mask, store, self._width, self._width)
            self._checked_masks.append(mask)


class Recording(BareCache):
    """The cache of a first pass in which the model attends by itself. `store` gets each store's number, K and V."""

    def __init__(
        self, spec: ModelSpec, store: Callable[[int, Tensor, Tensor], None], layers: list[Any], width: int
    ) -> None:
        super().__init__(layers, 0)
        self._spec, self._store, self._width = spec, store, width

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if layer not in self._spec.written_by or keys.shape[2] != self._width:
            raise Unsupported("its images or the like do not just take the place of tokens")
        number = self._spec.written_by.index(layer)
        self._store(number, *as_stored(self._spec.stores[number], keys, values))
        return keys, values


def as_stored(store: Store, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """K and V in the store's form: cast as autocast would, and with the two parts of a latent key joined."""
    keys, values = keys.to(store.dtype), values.to(store.dtype)
    return (torch.cat([keys, values], 3), keys) if store.is_latent else (keys, values)
