"""What a saved cache says of the model that made it, and whether that is the model at hand."""

import json
from typing import Any, NamedTuple

from torch import Tensor

from sfi_compile.decode.kv_cache.cache import Cache
from sfi_compile.decode.kv_cache.origin import Origin
from sfi_compile.decode.prefill import probe
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.fingerprint import constants_of, sampled_fingerprints, weights_digest
from sfi_compile.models.makeup import Makeup

_OTHER_WEIGHTS = "it was made by a model with other weights or positions"
_OTHER_RESULTS = "the model computes other K and V than it holds, as with other settings, adapters or hooks"


class Misfit(Exception):
    """Why a file cannot be loaded."""


class Stored(NamedTuple):
    weights: str
    constants: dict[str, Any]
    probes: list[Tensor]


def describe(decoder: Decoder, makeup: Makeup, origin: Origin) -> tuple[dict[str, Tensor], dict[str, str]]:
    """What a file says of the model, as tensors and metadata."""
    about = {"model": weights_digest(makeup, origin.weights), "layers": _layers(decoder)}
    probes = {f"probe.{index}": each.to("cpu", copy=True) for index, each in enumerate(probe.probe(decoder))}
    return probes, about | {"constants": json.dumps(constants_of(decoder, makeup))}


def read(file: Any) -> Stored:
    about, count = file.metadata(), sum(name.startswith("probe.") for name in list(file.keys()))
    probes = [file.get_tensor(f"probe.{index}") for index in range(count)]
    return Stored(about["model"], dict(json.loads(about["constants"])), probes)


def check_layers(about: dict[str, str], decoder: Decoder) -> None:
    if about.get("layers") != _layers(decoder):
        raise Misfit("it was made by a model with other layers, or in another dtype")


def check(stored: Stored, decoder: Decoder, makeup: Makeup, origin: Origin) -> None:
    if stored.weights != weights_digest(makeup, origin.weights):
        raise Misfit("it was made by a model with other weights or adapters")
    # A name that only one side has may come from another version of transformers.
    for name, values in constants_of(decoder, makeup).items():
        if (theirs := stored.constants.get(name, values)) != values:
            raise Misfit(f"it was made with {name} {theirs}, and the model has {values}")
    if not probe.differ_by_rounding(probe.probe(decoder), stored.probes, decoder):
        raise Misfit(_OTHER_RESULTS)


def check_by_contents(fingerprint: str | None, cache: Cache, decoder: Decoder, makeup: Makeup, is_fp8: bool) -> None:
    """Checks the model by working a row's first positions out again, since versions 1 and 2 say too little of it."""
    if fingerprint not in sampled_fingerprints(decoder, makeup):
        raise Misfit(_OTHER_WEIGHTS)
    for number, row in enumerate(cache.rows):
        ids = row.token_keys[: min(probe.TOKENS, row.exact_count)]
        if len(ids) and not (row.regime or row.media_end) and ids.min() >= 0 and ids.max() < decoder.vocabulary:
            fresh = probe.filled_with(decoder, ids)
            whole = [store for store, each in enumerate(cache.stores) if not each.window]
            ours = [each for store in whole for each in fresh.first_positions(store, 0, len(ids))]
            theirs = [each for store in whole for each in cache.first_positions(store, number, len(ids))]
            if not probe.differ_by_rounding(ours, theirs, decoder, is_fp8):
                raise Misfit(_OTHER_RESULTS)
            return


def _layers(decoder: Decoder) -> str:
    fields, stores = ("heads", "key_size", "value_size", "window", "is_chunked", "is_latent"), decoder.spec.stores
    return json.dumps([{name: getattr(each, name) for name in fields} | {"dtype": str(each.dtype)} for each in stores])
