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
from sfi_compile.decode.layers import Layers, kinds_of
from sfi_compile.decode.replays import Graphs
from sfi_compile.decode.rounds import Rounds
from sfi_compile.decode.sampling import Sampler, Stages
from sfi_compile.decode.settings import Settings
from sfi_compile.models.decoder import Decoder
from sfi_compile.runtime.notices import notices_for

_idle = WeakIdKeyDictionary()  # by the model's embedding
_lock = threading.Lock()


@dataclass
class Engine:
    purpose: tuple[Any, ...]  # all that shapes it
    layers: Layers
    rounds: Rounds
    parts: Parts | None  # exact mode's
    graphs: Graphs = field(default_factory=dict)


def take_engine(
    decoder: Decoder,
    cache: Cache,
    config: Config,
    settings: Settings,
    vocabulary: int,
    attend: Callable[..., Tensor] | None,
) -> Engine:
    """No other call gets it until it is given back."""
    kinds, stages = kinds_of(cache, config, settings), Stages.of(settings, vocabulary, decoder.device)
    unfit = [(name, kind.unfit) for name, kind in zip(cache.names, kinds, strict=True) if kind.unfit]
    if unfit and all(kind.dense for kind in kinds):
        notices_for(decoder.embedding).runs_dense(*unfit[0], config.strict)
    purpose = (tuple(cache.names), cache.capacity, kinds, config, settings.exact, stages, vocabulary, attend)
    with _lock:
        engine = _idle.pop(decoder.embedding, None)
    if engine is not None and engine.purpose == purpose:
        return engine
    del engine  # before its successor takes memory
    layers, rows = Layers(decoder, cache.names, kinds, config, settings.exact, attend), len(cache.held)
    rounds = Rounds(Sampler(stages, rows, vocabulary, decoder.device), rows, decoder.device)
    return Engine(purpose, layers, rounds, Parts(rounds, layers) if settings.exact else None)


def give_back(decoder: Decoder, engine: Engine) -> None:
    with _lock:
        _idle[decoder.embedding] = engine
