"""Pieces between attentions that are alike compile once, and no others share code."""

import pytest
import torch
from decoding import PROMPT, SMALL, random_tokens, tiny_model
from generating import assert_as_transformers, generate
from naive.following import check_generation, slow

import sfi_compile
from sfi_compile.backend import lowering, piecewise


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that Inductor would get. They run as they are."""
    seen = []
    monkeypatch.setattr(lowering, "compile_with_inductor", lambda graph, *_, **__: (seen.append(graph), graph)[1])
    return seen


def assert_is_right(model, exact=False):
    options = SMALL | {"compiler": "inductor"}
    if exact:
        with sfi_compile.report() as report:
            assert_as_transformers(model, random_tokens(2, 40), None, 6, options, exact=True)
    else:
        _, report = check_generation(model, lambda: generate(model, random_tokens(2, PROMPT), None, 6, options))
    assert report.rewritten == model.config.num_hidden_layers


@pytest.mark.parametrize(("exact", "graphs"), [(False, 3), slow(True, 6)])
def test_a_model_compiles_its_start_one_layer_and_its_end(exact, graphs, compiled):
    assert_is_right(tiny_model(num_hidden_layers=5), exact=exact)
    assert len(compiled) == graphs


@pytest.mark.parametrize("change", ["constant", *map(slow, ("function", "size", "shared weight"))])
def test_a_layer_that_differs_gets_its_own_code(change, compiled):
    model = tiny_model(num_hidden_layers=5)
    layer = model.model.layers[2]
    if change == "constant":
        layer.post_attention_layernorm.variance_epsilon = 5.0
    elif change == "function":
        layer.mlp.act_fn = torch.nn.Mish()
    elif change == "size":
        layer.mlp = tiny_model(intermediate_size=48).model.layers[0].mlp
    else:
        layer.mlp.up_proj.weight.data = layer.mlp.gate_proj.weight.data
    assert_is_right(model)
    assert len(compiled) == 4


def test_a_mode_that_spans_an_attention_keeps_the_graph_whole(compiled):
    model = tiny_model(num_hidden_layers=5)
    attention = model.model.layers[2].self_attn
    attention.forward = torch.autocast(model.device.type, enabled=False)(attention.forward)
    assert_is_right(model)
    assert len(compiled) == 1


@pytest.mark.slow
def test_on_inductor(monkeypatch):
    results, split = [], piecewise.compile_piecewise
    monkeypatch.setattr(lowering, "compile_piecewise", lambda *args: (results.append(split(*args)), results[-1])[1])
    assert_is_right(tiny_model("qwen3", num_hidden_layers=3))
    assert results and all(results)
