"""Which cache a call gets: one in the model's dtype, or a low-bit one with the model's balance."""

import torch
from torch import Tensor

from sfi_compile.config import MODEL_DTYPE, Config
from sfi_compile.decode.kv_cache.cache import Cache, own_cache
from sfi_compile.decode.kv_cache.forms import Coding, codable_stores, state_forms
from sfi_compile.kernels.attention import empty_output
from sfi_compile.kernels.low_bit import WIDEST_HEAD
from sfi_compile.kernels.low_bit.balance import balance_of, made_up_tokens
from sfi_compile.models.decoder import Decoder, Pass
from sfi_compile.models.features.recurrent import layers_holding
from sfi_compile.torch_private.modules import without_hooks


def why_no_codes(config: Config, exact: bool) -> str | None:
    """Why such a call needs a cache in the model's dtype, if it does."""
    return "exact=True gives the dense model's output" if exact else config.why_no_codes


def cache_dtype_for(decoder: Decoder, config: Config, named: str | None = None, exact: bool = False) -> str:
    """The dtype of a new cache."""
    reason = why_no_codes(config, exact)
    if not reason and not codable_stores(decoder):
        reason = f"each layer has a window, latent attention, float64, or heads that are wider than {WIDEST_HEAD}"
    if reason and named not in (None, MODEL_DTYPE):
        raise ValueError(f"Cannot use cache_dtype={named!r}: {reason}.")
    return named or (MODEL_DTYPE if reason else config.cache_dtype_on(decoder.device.type))


def cache_for(decoder: Decoder, given: object, config: Config, named: str | None, exact: bool) -> Cache:
    """The `given` cache, once it is checked, or else a new one."""
    cache_dtype = cache_dtype_for(decoder, config, named, exact)
    if given is None:
        return Cache(decoder, coding_for(decoder, cache_dtype))
    if named not in (None, (cache := own_cache(given)).dtype) and not why_no_codes(config, exact):
        raise ValueError(f"The cache was begun with cache_dtype={cache.dtype!r}, and keeps that. Begin a new one.")
    return own_cache(given)


def coding_for(decoder: Decoder, cache_dtype: str) -> Coding | None:
    """Finds the balance, in a pass that the user's hooks do not see."""
    if cache_dtype == MODEL_DTYPE:
        return None
    spec, stores, balances = decoder.spec, codable_stores(decoder), dict[int, Tensor]()

    def attend(site: int, query: Tensor, keys: Tensor, values: Tensor, *terms: object) -> Tensor:
        if (store := spec.sites[site].store) in stores and store not in balances:
            balances[store] = balance_of(query[0], keys[0])
        expansion = spec.expansions[site]
        return empty_output(query, values.shape[3] if expansion is None else expansion.values.shape[2]).zero_()

    ids, positions = made_up_tokens(decoder.vocabulary, decoder.position_limit)
    states = [torch.zeros(1, *shape, dtype=dtype, device=decoder.device) for shape, dtype in state_forms(decoder)]
    layers = layers_holding(states, spec.cache_layers, has_history=False)
    given = Pass(positions[None].to(decoder.device), attend, layers, 0 if spec.needs_length else None)
    longest, decoder.rotary.longest = decoder.rotary.longest, int(positions.max()) + 1
    decoder.logits(ids[None].to(decoder.device), given, 1, without_hooks(decoder.runner))
    decoder.rotary.longest = longest
    return Coding(cache_dtype, balances)
