"""A long prefill compiles its small operations, once for all layers, and a short one compiles nothing."""

import gc
import weakref

import pytest
import torch
from decoding import assert_close, random_tokens, tiny_model
from families import Family
from generating import generate
from prefilling import shrink_fusion

from sfi_compile.decode.prefill import chunk, fusion
from sfi_compile.decode.prefill.chunk import Chunk

OPTIONS = {"compiler": "inductor", "preset": "dense"}


@pytest.fixture
def graphs(monkeypatch):
    return shrink_fusion(monkeypatch)


def check(model, length, **settings):
    ids = random_tokens(1, length)
    assert_close(generate(model, ids, torch.ones_like(ids), 1, OPTIONS, **settings).logits[0], model(ids).logits[:, -1])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_each_region_is_compiled_once_for_all_layers_and_widths(graphs, attention):
    model = tiny_model("qwen3", num_hidden_layers=3)
    model.set_attn_implementation(attention)
    before = [dict(vars(each)) for each in model.modules()]
    check(model, 99)
    assert not graphs
    check(model, 130, prefill_chunk_size=50)
    counts = [sum(name in each for each in graphs) for name in ("rsqrt", "silu", "cat", "lerp")]
    assert counts[:3] == [3, 1, 1] and counts[3] >= 1  # the hidden state's norm, the queries' and the keys'
    compiled = len(graphs)
    check(model, 117, prefill_chunk_size=70)
    assert len(graphs) == compiled and before == [vars(each) for each in model.modules()]


def test_a_region_that_cannot_be_traced_runs_as_it_is_and_so_does_a_model_with_hooks(graphs):
    model = tiny_model()

    class Gated(type(model.model.layers[0].mlp)):
        def forward(self, hidden):
            return super().forward(hidden) * (2 if hidden.isfinite().all() else 1)

    for layer in model.model.layers:
        layer.mlp.__class__ = Gated
    ids = random_tokens(1, 120)
    # No step is taken, which could not be compiled either.
    assert_close(generate(model, ids, None, 1, OPTIONS).logits[0], model(ids).logits[:, -1])
    assert graphs and not any("silu" in each for each in graphs)

    model, hooked = tiny_model("qwen3"), []
    model.model.norm.register_forward_hook(lambda module, *_: hooked.append(module))
    graphs.clear()
    check(model, 120)
    assert not graphs and set(hooked) == {model.model.norm}


def test_the_last_layer_attends_for_the_last_token_alone_unless_a_recurrent_layer_follows(graphs, monkeypatch):
    widths, attend = [], Chunk._attend_densely
    monkeypatch.setattr(Chunk, "_attend_densely", lambda *given: (widths.append(given[2].shape[2]), attend(*given))[1])
    check(tiny_model(), 120, prefill_chunk_size=70)
    assert widths == [70, 1, 50, 1]
    widths.clear()
    check(Family("lfm2", "", {"layer_types": ["full_attention", "conv"]}).build(), 120)
    assert widths[0] > 100


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        # The last layer has one query, and the last pass is too narrow to plan for.
        (130, [(50, 50, True), (50, 50, True), (50, 50, False)]),
        (140, [(50, 50, True), (50, 50, True), (50, 50, False), (40, 40, True), (40, 100, False)]),
        (99, []),  # a short prompt plans only for a whole pass over earlier positions
    ],
)
def test_wide_passes_go_to_cudnn_and_its_parts_are_merged(graphs, monkeypatch, length, expected):
    calls = []

    def cudnn(query, keys, values, is_causal, scale):
        calls.append((query.shape[2], keys.shape[2], is_causal))
        keys, values = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (keys, values))
        logits = query @ keys.mT * scale
        logits = logits.masked_fill(torch.ones_like(logits).triu(1) * is_causal > 0, -torch.inf)
        return logits.softmax(3) @ values, logits.logsumexp(3)

    monkeypatch.setattr(chunk, "cudnn_attention_with_log_sums", cudnn)
    monkeypatch.setattr(chunk, "_LARGE", 50)
    monkeypatch.setattr(chunk, "_LARGE_IF_LONG", 40)
    check(tiny_model(), length, prefill_chunk_size=50)
    assert calls == expected


def test_it_keeps_no_model_alive(graphs):
    model = tiny_model()
    check(model, 120)
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    del model
    gc.collect()
    assert graphs and weight() is None


@pytest.mark.slow
def test_inductor_rounds_a_region_as_the_model_does(monkeypatch):
    monkeypatch.setattr(fusion, "LEAST_TOKENS", 100)
    monkeypatch.setattr(fusion, "LEAST_WIDTH", 8)
    model, ids = tiny_model(dtype=torch.bfloat16, num_hidden_layers=1), random_tokens(1, 120)
    fused, plain = (generate(model, ids, None, 1, OPTIONS | {"compiler": each}) for each in ("inductor", "eager"))
    for ours, theirs in zip(fused.cache.pools, plain.cache.pools, strict=True):
        assert (ours != theirs).float().mean() < 0.01
    torch.testing.assert_close(fused.logits[0], plain.logits[0], rtol=0, atol=0.05)
