"""Which cache a call gets: one in the model's dtype, or a low-bit one with the model's balance."""

from sfi_compile.config import MODEL_DTYPE, Config
from sfi_compile.decode.kv_cache.balances import balances_of
from sfi_compile.decode.kv_cache.cache import Cache, own_cache
from sfi_compile.decode.kv_cache.forms import Coding, codable_stores
from sfi_compile.decode.settings import Settings
from sfi_compile.kernels.low_bit import WIDEST_HEAD
from sfi_compile.models.decoder import Decoder


def why_no_codes(config: Config, exact: bool, drafts: bool = False) -> str | None:
    """Why such a call needs a cache in the model's dtype, if it does."""
    if exact:
        return "exact=True gives the dense model's output"
    return "drafts=True moves K and V within the cache" if drafts else config.why_no_codes


def cache_dtype_for(
    decoder: Decoder, config: Config, named: str | None = None, exact: bool = False, drafts: bool = False
) -> str:
    """The dtype of a new cache."""
    reason = why_no_codes(config, exact, drafts)
    if not reason and not codable_stores(decoder):
        reason = f"each layer has a window, latent attention, float64, or heads that are wider than {WIDEST_HEAD}"
    if reason and named not in (None, MODEL_DTYPE):
        raise ValueError(f"Cannot use cache_dtype={named!r}: {reason}.")
    return named or (MODEL_DTYPE if reason else config.cache_dtype_on(decoder.device.type))


def cache_for(decoder: Decoder, given: object, config: Config, settings: Settings) -> Cache:
    """The `given` cache, once it is checked, or else a new one."""
    named, mode = settings.cache_dtype, (settings.exact, settings.drafts)
    cache_dtype = cache_dtype_for(decoder, config, named, *mode)
    if given is None:
        return Cache(decoder, coding_for(decoder, cache_dtype))
    cache = own_cache(given)
    if named not in (None, cache.dtype) and not why_no_codes(config, *mode):
        raise ValueError(f"The cache was begun with cache_dtype={cache.dtype!r}, and keeps that. Begin a new one.")
    return cache


def coding_for(decoder: Decoder, cache_dtype: str) -> Coding | None:
    if cache_dtype == MODEL_DTYPE:
        return None
    balances = balances_of(decoder)
    return Coding(cache_dtype, {store: balances[store] for store in codable_stores(decoder)})
