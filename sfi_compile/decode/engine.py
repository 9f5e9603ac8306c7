"""What the loop keeps on the device. It stays for the model's next call, with CUDA graphs but no cache."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sfi_compile.config import Config
from sfi_compile.decode.cache import Cache
from sfi_compile.decode.exact.parts import Parts
from sfi_compile.decode.extras import Extras
from sfi_compile.decode.layers import Layers, kinds_of
from sfi_compile.decode.replays import Graphs
from sfi_compile.decode.rounds import Rounds
from sfi_compile.decode.sampling import Sampler, Stages
from sfi_compile.decode.settings import Settings
from sfi_compile.models.decoder import Decoder
from sfi_compile.runtime.draft_weights import DraftWeights
from sfi_compile.runtime.notices import LEFT_DENSE, notices_for
from sfi_compile.torch_private.tensors import times_written

_idle = WeakIdKeyDictionary()  # by the model's embedding
_lock = threading.Lock()


@dataclass
class Engine:
    purpose: tuple[Any, ...]  # all that shapes it
    layers: Layers
    extras: Extras
    rounds: Rounds
    parts: Parts | None  # exact mode's
    graphs: Graphs = field(default_factory=dict)
    is_warm: bool = False  # its step has been compiled ahead of a call's first token


def take_engine(
    decoder: Decoder,
    cache: Cache,
    config: Config,
    settings: Settings,
    vocabulary: int,
    attend: Callable[..., Tensor] | None,
    in_lockstep: bool,
) -> Engine:
    """No other call gets it until it is given back."""
    kinds, stages = kinds_of(decoder, cache, config, settings), Stages.of(settings, vocabulary, decoder.device)
    sites, exact = decoder.anatomy.sites, settings.exact
    unasked = [(site.name, kind.dense) for site, kind in zip(sites, kinds, strict=True) if kind.dense != LEFT_DENSE]
    if unasked and all(kind.dense for kind in kinds):
        notices_for(decoder.embedding).runs_dense(unasked[0][0], str(unasked[0][1]), config.strict)
    form = sites, cache.layout.capacity, cache.layout.is_paged, [(each.shape, each.dtype) for each in cache.local]
    copied = settings.draft_weights and [(each.data_ptr(), times_written(each)) for each in decoder.model.parameters()]
    purpose = (form, kinds, config, exact, in_lockstep, stages, vocabulary, attend, copied)
    with _lock:
        engine = _idle.pop(decoder.embedding, None)
    if engine is not None and engine.purpose == purpose:
        return engine
    del engine  # before its successor takes memory
    layers, extras = Layers(decoder, cache, kinds, config, exact, attend), Extras(decoder, cache, exact)
    rounds = Rounds(Sampler(stages, len(cache.rows), vocabulary, decoder.device), len(cache.rows), decoder.device)
    copies = DraftWeights(decoder.output_weight) if copied else None
    return Engine(
        purpose, layers, extras, rounds, Parts(rounds, layers, extras, in_lockstep, copies) if exact else None
    )


def give_back(decoder: Decoder, engine: Engine) -> None:
    with _lock:
        _idle[decoder.embedding] = engine
