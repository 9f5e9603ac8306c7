"""PEFT's adapters: which are in use, and the positions that prompt and prefix tuning put before every prompt."""

from typing import Any, NamedTuple

from torch import Tensor

from sfi_compile.models.decoder import Decoder
from sfi_compile.models.refusals import Unsupported

_AS_EMBEDDINGS, _AS_CACHE = ("PROMPT_TUNING", "P_TUNING", "CPT"), ("PREFIX_TUNING", "CARTRIDGE")


class Virtual(NamedTuple):
    """The positions that an adapter puts before a prompt, in one of two forms."""

    embeddings: Tensor | None  # [T, hidden size]
    cached: list[tuple[Tensor, Tensor]] | None  # each store's K and V, [1, H, T, D]


def idle_adapters(module: Any, names: set[str]) -> set[str]:
    """The model's adapters that this layer does not use: none, if it is no adapter's layer."""
    if not isinstance(getattr(type(module), "disable_adapters", None), property):
        return set()
    return names if module.disable_adapters else names - set(module.active_adapters)


def virtual_positions(decoder: Decoder) -> Virtual | None:
    if not decoder.adds_positions:
        return None
    if not decoder.spec.resumes:
        raise Unsupported("its recurrent layers cannot go on from its adapter's positions")
    if (kind := decoder.model.active_peft_config.peft_type) not in (*_AS_EMBEDDINGS, *_AS_CACHE):
        raise Unsupported(f"its adapter is of the type {getattr(kind, 'value', kind)}")
    prompt: Any = decoder.model.get_prompt(1)
    if kind in _AS_EMBEDDINGS:
        return Virtual(prompt[0].detach().to(decoder.embedding), None)
    spec, count, cached = decoder.spec, decoder.model.active_peft_config.num_virtual_tokens, []
    for store, number in zip(spec.stores, spec.written_by, strict=True):
        keys, values = (getattr(prompt.layers[number], name, None) for name in ("keys", "values"))
        if spec.mixers or keys is None or values is None or keys.shape[1:] != (store.heads, count, store.key_size):
            raise Unsupported("its adapter's prefix does not fit every layer's cache")
        cached.append((keys.detach().to(store.dtype), values.detach().to(store.dtype)))
    return Virtual(None, cached)
