"""Sampled prefill at a size that a test can afford, and what it is compared with."""

import functools

import torch
from decoding import tiny_model, unrounded_model

from sfi_compile.decode.prefill import fusion
from sfi_compile.kernels.prefill import constants
from sfi_compile.runtime import prefill

# With dense steps, so that all that differs from dense is due to prefill.
SAMPLED = {"preset": "dense", "prefill": "sampled", "prefill_limit": 0.1}
FIRST_LAYER = SAMPLED | {"dense_layers": [1]}


def shrink_prefill(monkeypatch, chunk=16):
    """A prompt of 8 chunks is then long enough. Its first 2 are dense, as is any that touches its last half chunk."""
    monkeypatch.setattr(constants, "CHUNK", chunk)
    monkeypatch.setattr(constants, "NEAR", chunk)
    for name, value in {"LEAST_PROMPT": 8 * chunk, "DENSE_START": 2 * chunk, "DENSE_END": chunk // 2}.items():
        monkeypatch.setattr(prefill, name, value)


def shrink_fusion(monkeypatch):
    """A prompt of 100 tokens is then compiled by regions, which run as they are. The list gets the text of each."""
    seen = []
    monkeypatch.setattr(fusion, "LEAST_TOKENS", 100)
    monkeypatch.setattr(fusion, "LEAST_WIDTH", 8)
    monkeypatch.setattr(fusion, "lower_region", lambda graph, inputs: (seen.append(graph.code), graph)[1])
    monkeypatch.setattr(fusion, "_compiled", functools.cache(fusion._compiled.__wrapped__))
    return seen


def dense_attention(attention, row):
    """In float64, for queries at the last positions of a row that has no pages."""
    keys, values = (
        each[row].double().repeat_interleave(attention.group, 0)
        for each in (attention.view.keys, attention.view.values)
    )
    logits = attention.query[0].double() @ keys.mT * attention.scale
    if attention.cap:
        logits = attention.cap * (logits / attention.cap).tanh()
    width, length = logits.shape[1:]
    logits.masked_fill_(torch.ones_like(logits).triu(length - width + 1) > 0, -torch.inf)
    if attention.sink_logits is not None:
        logits = torch.cat([logits, attention.sink_logits[0, :, None, None].double().expand(-1, width, 1)], 2)
    return (logits.softmax(2)[..., :length] @ values)[None].to(attention.query.dtype)


def softened(model):
    """A tiny model's look-ups are sharp and random, so no probe foresees them, and its heads would read everything."""
    for name, weight in model.named_parameters():
        if name.endswith("q_proj.weight"):
            weight.div_(4)
    return model


def soft_model():
    return softened(tiny_model())


def two_layers():
    """A model whose first layer draws alike however its products are summed. The second shows all of its outputs."""
    model = tiny_model(rms_norm_eps=0.0)
    model.model.layers[0], model.model.embed_tokens = (own := unrounded_model().model).layers[0], own.embed_tokens
    return softened(model)
