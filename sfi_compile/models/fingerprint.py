"""Tells one model from another across processes, devices and versions of transformers.

Saved caches hold these, so what they give must not change.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from sfi_compile.models.config import rope_variants
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.makeup import Makeup
from sfi_compile.torch_private.tensors import plain_tensors

_SAMPLES = 256  # of each weight
_ACTIVATION_FIELDS = ("hidden_act", "hidden_activation", "activation_function")
_ROTARY_FIELDS = ("rope_theta", "factor", "original_max_position_embeddings", "short_factor", "long_factor")


def weights_digest(makeup: Makeup, checksums: list[int]) -> str:
    """A digest of each weight's checksum and layer. It uses no names and no order, which transformers may change."""
    layers = ([int(part) for part in path.split(".") if part.isdecimal()] for path, _ in makeup.weights)
    return _digest(sorted({(checksum, *numbers) for checksum, numbers in zip(checksums, layers, strict=True)}))


def constants_of(decoder: Decoder, makeup: Makeup) -> dict[str, list[str]]:
    """The modules' float attributes by name, such as an epsilon or LoRA's scaling, and some of the config."""
    values = defaultdict(set)
    for name, setting in makeup.settings:
        if name != "config" and name != "p" and "drop" not in name:
            for number in _floats_in(setting):
                values[name].add(f"{number:.6g}")
    values["activation"] = {str(getattr(decoder.config, name, None)) for name in _ACTIVATION_FIELDS} - {"None"}
    ropes = (f"{name}={_rounded(value)}" for rope in rope_variants(decoder.config) for name, value in rope.items())
    values["rope_parameters"] = {each for each in ropes if not each.endswith("=None") and not each.startswith("type=")}
    return {name: sorted(each) for name, each in values.items()}


def sampled_fingerprints(decoder: Decoder, makeup: Makeup) -> set[str]:
    """The digests that files of versions 1 and 2 may hold: of 256 values a weight, with or without idle adapters."""
    rotary = sorted(
        str([torch.tensor(rope.get(name) or 0, dtype=torch.float64, device="cpu").tolist() for name in _ROTARY_FIELDS])
        for rope in rope_variants(decoder.config)
    )
    digests = [(each, hashlib.sha256(_sample(each)).hexdigest()) for each in decoder.model.parameters()]
    used = {id(each) for _, each in makeup.weights}
    in_use = (digest for each, digest in digests if used.issuperset(map(id, plain_tensors(each))))
    return {_digest([sorted(chosen), rotary]) for chosen in ((digest for _, digest in digests), in_use)}


def _floats_in(setting: Any) -> Iterator[float]:
    values: Iterable[Any] = setting.values() if isinstance(setting, dict) else [setting]
    return (each for each in values if type(each) is float)


def _rounded(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [*map(_rounded, value)]
    return f"{value:.6g}" if isinstance(value, int | float) else value


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _sample(weight: Tensor) -> bytes:
    values = (weight.detach() if type(weight.detach()) is Tensor else weight.dequantize()).flatten()
    places = torch.arange(_SAMPLES, device=values.device) * (len(values) - 1) // (_SAMPLES - 1)
    return values[places].to("cpu", torch.float32).numpy().tobytes() if len(values) else b""
