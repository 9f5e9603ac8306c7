"""A cache whose K and V are FP8 codes, with a scale for each head's keys and one for its values."""

import torch
from torch import Tensor

from sfi_compile.decode.kv_cache.cache import FP8, Cache, own_cache
from sfi_compile.decode.prefill.probe import filled_with, made_up_ids
from sfi_compile.models.decoder import Decoder

_PROBE_TOKENS = 64
_HEADROOM = 16  # over the probe's largest value. FP8 then keeps its precision down to about a thousandth of that.


def cache_for(decoder: Decoder, given: object, cache_dtype: str | None, exact: bool) -> Cache:
    """The `given` cache, once it is checked, or else a new one."""
    if exact and (cache_dtype or (given is not None and own_cache(given).scales)):
        raise ValueError("An FP8 cache changes the output, so exact=True cannot use one.")
    if given is None:
        return Cache(decoder, scales_for(decoder) if cache_dtype else None)
    if cache_dtype and not own_cache(given).scales:
        raise ValueError("The cache was begun without cache_dtype='fp8', and keeps its dtype. Begin a new one.")
    return own_cache(given)


def scales_for(decoder: Decoder) -> list[Tensor]:
    """The scales, from a made-up prompt, so that they depend on the model alone. Powers of two add no rounding."""
    cache = filled_with(decoder, made_up_ids(decoder, _PROBE_TOKENS))
    scales = []
    for store, (keys, values) in zip(cache.stores, cache.keys_and_values(), strict=True):
        largest = torch.stack([each.abs().amax((0, 2, 3)) for each in (keys, keys if store.is_latent else values)])
        largest = largest.float().where(largest.isfinite() & (largest > 0), 1.0)
        scales.append((largest * _HEADROOM / torch.finfo(FP8).max).log2().ceil().exp2())
    return scales
