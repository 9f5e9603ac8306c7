"""Finds a model's balance, in a pass that the user's hooks do not see. It is kept for the model's later caches."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sfi_compile.decode.kv_cache.forms import state_forms
from sfi_compile.kernels.attention import empty_output
from sfi_compile.kernels.common.balance import balance_of, made_up_tokens
from sfi_compile.models.decoder import Decoder, Pass
from sfi_compile.models.features.recurrent import layers_holding
from sfi_compile.torch_private.modules import without_hooks
from sfi_compile.torch_private.tensors import times_written

_found = WeakIdKeyDictionary()  # by the model's embedding: how its weights were, and its balances


def balances_of(decoder: Decoder) -> dict[int, Tensor]:
    """Each store's, [H, D]. They are never written, so caches share them."""
    state = decoder.spec.stores, [(each.data_ptr(), times_written(each)) for each in decoder.model.parameters()]
    known, balances = _found.get(decoder.embedding, (None, None))
    if known != state:
        _, balances = _found[decoder.embedding] = state, _feed_made_up_tokens(decoder)
    return balances


def forget_balances(decoder: Decoder) -> None:
    """For a model that has changed, perhaps in a way that no count of writes shows."""
    _found.pop(decoder.embedding, None)


def _feed_made_up_tokens(decoder: Decoder) -> dict[int, Tensor]:
    spec, balances = decoder.spec, dict[int, Tensor]()

    def attend(site: int, query: Tensor, keys: Tensor, values: Tensor, *terms: object) -> Tensor:
        if (expansion := spec.expansions[site]) is None and spec.sites[site].store not in balances:
            balances[spec.sites[site].store] = balance_of(query[0], keys[0])
        return empty_output(query, values.shape[3] if expansion is None else expansion.values.shape[2]).zero_()

    ids, positions = made_up_tokens(decoder.vocabulary, decoder.position_limit)
    states = [torch.zeros(1, *shape, dtype=dtype, device=decoder.device) for shape, dtype in state_forms(decoder)]
    layers = layers_holding(states, spec.cache_layers, has_history=False)
    given = Pass(positions[None].to(decoder.device), attend, layers, 0 if spec.needs_length else None)
    longest, decoder.rotary.longest = decoder.rotary.longest, int(positions.max()) + 1
    decoder.logits(ids[None].to(decoder.device), given, given.positions[0, :1], without_hooks(decoder.runner))
    decoder.rotary.longest = longest
    return balances
