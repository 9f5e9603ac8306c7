"""Tells one model from another across processes, without reading all its weights."""

import hashlib
import json

import torch
from torch import Tensor

from sfi_compile.models.config import rope_variants
from sfi_compile.models.decoder import Decoder

_SAMPLES = 256  # of each weight
_ROTARY_FIELDS = ("rope_theta", "factor", "original_max_position_embeddings", "short_factor", "long_factor")


def fingerprint(decoder: Decoder) -> str:
    """Of a sample of each weight, and of the rotary embedding. It uses no names, which transformers may change.

    Saved caches hold it, so it must not change either.
    """
    digests = sorted(hashlib.sha256(_sample(weight)).hexdigest() for weight in decoder.model.parameters())
    rotary = sorted(
        str([torch.tensor(rope.get(name) or 0, dtype=torch.float64, device="cpu").tolist() for name in _ROTARY_FIELDS])
        for rope in rope_variants(decoder.config)
    )
    return hashlib.sha256(json.dumps([digests, rotary]).encode()).hexdigest()


def _sample(weight: Tensor) -> bytes:
    values = (weight.detach() if type(weight.detach()) is Tensor else weight.dequantize()).flatten()
    places = torch.arange(_SAMPLES, device=values.device) * (len(values) - 1) // (_SAMPLES - 1)
    return values[places].to("cpu", torch.float32).numpy().tobytes() if len(values) else b""
