"""What a model caches for a few tokens, which shows what it computes, in any version of transformers."""

import torch
from torch import Tensor

from sfi_compile.decode.kv_cache.cache import Cache
from sfi_compile.decode.monitor import Monitor
from sfi_compile.decode.prefill.feed import Prefill
from sfi_compile.decode.prompts import Prompt
from sfi_compile.models.decoder import Decoder

TOKENS = 8
_STRIDE = 7919
_TF32_ERROR, _FP8_ERROR = 0.01, 0.1


def made_up_ids(decoder: Decoder, count: int) -> Tensor:
    count = min(count, decoder.position_limit or count)
    return torch.arange(count, device="cpu") * _STRIDE % -(-decoder.vocabulary // 2)  # special ones come last


def filled_with(decoder: Decoder, ids: Tensor) -> Cache:
    cache, longest = Cache(decoder), decoder.rotary.longest
    decoder.rotary.longest = len(ids)
    cache.arrange([(0, 0)], [len(ids)])
    Prefill(decoder, cache, Monitor()).feed([Prompt.of(ids)])
    decoder.rotary.longest = longest
    return cache


def probe(decoder: Decoder) -> list[Tensor]:
    """Each store's K and V as [tokens, elements], and each recurrent state as one line."""
    cache = filled_with(decoder, ids := made_up_ids(decoder, TOKENS))
    stores = [each for store in range(len(cache.stores)) for each in cache.first_positions(store, 0, len(ids))]
    return [*stores, *(each.flatten(1) for each in cache.states)]


def differ_by_rounding(ours: list[Tensor], theirs: list[Tensor], decoder: Decoder, is_fp8: bool = False) -> bool:
    """Whether they are as close as on two devices. The median token counts, since rounding can change its expert."""
    limit = max(16 * torch.finfo(decoder.spec.stores[0].dtype).eps, _TF32_ERROR) + _FP8_ERROR * is_fp8
    for one, other in zip(ours, theirs, strict=False):
        one, other = one.double().cpu(), other.double().cpu()
        if one.shape != other.shape or ((one - other).norm(dim=1) / one.norm(dim=1)).nanmedian() > limit:
            return False
    return len(ours) == len(theirs)
