"""What the loop keeps on the device. It stays for the model's next call, with CUDA graphs but no cache."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sfi_compile.decode.engine.extras import Extras
from sfi_compile.decode.engine.kinds import Kind
from sfi_compile.decode.engine.layers import Layers
from sfi_compile.decode.engine.prefixes import Prefixes
from sfi_compile.decode.engine.replays import Graphs
from sfi_compile.decode.engine.rounds import Rounds
from sfi_compile.decode.engine.sampling import Sampler, Stages
from sfi_compile.decode.request import Request
from sfi_compile.decode.speculative.paths import Paths
from sfi_compile.decode.speculative.phases import Phases
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.refusals import Unsupported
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
    phases: Phases | None  # if it speculates
    graphs: Graphs = field(default_factory=dict)
    warm_widths: set[int] = field(default_factory=set)  # of the passes that were compiled ahead of a first token


def take_engine(
    request: Request, kinds: list[Kind], prefixes: Prefixes, vocabulary: int, attend: Callable[..., Tensor] | None
) -> Engine:
    """The model's last engine if it fits, or a new one. No other call gets it until it is given back."""
    decoder, cache, config, settings = request.decoder, request.cache, request.config, request.settings
    stages, sites = Stages.of(settings, vocabulary, decoder.device), decoder.spec.sites
    if settings.speculates and (unfit := next((kind.unfit for kind in kinds if kind.unfit), None)):
        raise Unsupported(unfit)
    unasked = [(site.name, kind.dense) for site, kind in zip(sites, kinds, strict=True) if kind.dense != LEFT_DENSE]
    if unasked and all(kind.dense for kind in kinds):
        notices_for(decoder.embedding).runs_dense(unasked[0][0], str(unasked[0][1]), config.strict)
    local = [(each.shape, each.dtype) for each in cache.local]
    form = sites, cache.page_table.capacity, cache.page_table.is_paged, local, prefixes.form
    copied = settings.draft_weights and [(each.data_ptr(), times_written(each)) for each in decoder.model.parameters()]
    mode = settings.exact, settings.drafts, request.rules.processes
    purpose = (form, kinds, config, mode, stages, vocabulary, attend, copied)
    with _lock:
        engine = _idle.pop(decoder.embedding, None)
    if engine is not None and engine.purpose == purpose:
        return engine
    del engine  # before its successor takes memory
    layers, extras = Layers(request, kinds, bool(prefixes.groups), attend), Extras(decoder, cache, settings.exact)
    rounds = Rounds(Sampler(stages, len(cache.rows), vocabulary, decoder.device), len(cache.rows), decoder.device)
    phases = None
    if settings.speculates:
        # These take a token's place in the pass for its position, which holds only for a chain.
        needs_chains = decoder.spec.mixers or decoder.spec.needs_length or any(kind.window for kind in kinds)
        copies = DraftWeights(decoder.output_weight) if copied else None
        phases = Phases(rounds, layers, extras, None if needs_chains else Paths(cache), copies)
    return Engine(purpose, layers, extras, rounds, phases)


def give_back(decoder: Decoder, engine: Engine) -> None:
    with _lock:
        _idle[decoder.embedding] = engine
