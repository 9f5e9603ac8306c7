"""Keeps pages apart that must not be taken for each other: by their format, and by the attention that computed them."""

import hashlib
from typing import Any

from sfi_compile.config import OPTION_NAMES, Config
from sfi_compile.integrations.vllm.layers import Layers
from sfi_compile.integrations.vllm.private import Engine

_VERSION = 1  # of the pages' format, which a connector may keep on a disk
_MARK = "|sfi:"
_WITHOUT_EFFECT = "tokenizer", "compiler", "layout", "strict"


def format_of(engine: Engine, layers: Layers | None) -> str:
    """A digest of all that it takes to read a worker's pages."""
    forms = []
    for layer in engine.layers if layers else ():
        key_bits, has_sketch = (getattr(layer.impl, name, None) for name in ("key_bits", "has_sketch"))
        balance = layers.balances[layer.name].tolist() if layers and key_bits else None
        forms.append((layer.name, layer.dtypes, key_bits, has_sketch, balance))
    return _digest(_VERSION, engine.page_layout, forms)


class Origins:
    """Names the kind of pages that a request may read, which is the kind that it writes."""

    def __init__(self, formats: list[str], config: Config, is_exact: bool, has_connector: bool) -> None:
        options = [(name, getattr(config, name)) for name in OPTION_NAMES if name not in _WITHOUT_EFFECT]
        self._dense = _digest(formats)
        self._own = self._dense if is_exact else _digest(formats, options)
        self._has_connector = has_connector

    def of(self, is_dense: bool) -> str:
        return self._dense if is_dense else self._own

    def salted(self, salt: str | None, is_dense: bool) -> str | None:
        """A request's `cache_salt`. The usual kind needs no mark while its pages stay here, unless it fakes one."""
        if self._has_connector or self.of(is_dense) != self._own or _MARK in (salt or ""):
            return f"{salt or ''}{_MARK}{self.of(is_dense)}"
        return salt


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
