"""A cache that the model grows by cat is extended in place, and nobody who holds an older one can tell."""

import copy

import pytest
import torch
from decoding import (
    PAPER,
    PROMPT,
    SMALL,
    assert_close,
    compile_sfi,
    decode,
    feed,
    new_cache,
    random_tokens,
    tiny_model,
    unique_graphs,
)
from naive.following import check_steps, slow, watched
from own_decoder import ROWS, STEPS, Decoder, run, sdpa
from torch.utils._python_dispatch import TorchDispatchMode

import sfi_compile
from sfi_compile.adapter import growth


class Allocations(TorchDispatchMode):
    """The largest tensor that any operation makes, those inside SFI's ops apart."""

    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not function.is_view and not function._schema.is_mutable:
            self.largest = max(self.largest, result.numel())
        return result


def test_a_step_copies_nothing_and_leaves_the_cache_as_cat_would(monkeypatch):
    model, tokens = tiny_model(attn_implementation="eager"), random_tokens(2, 208)
    cache, expected, allocations = new_cache(model, "dynamic"), new_cache(model, "dynamic"), Allocations()
    compiled = compile_sfi(model)
    decode(model, model, expected, tokens, 200)
    decode(model, compiled, cache, tokens[:, :204], 200)
    address, call = cache.layers[0].keys.data_ptr(), sfi_compile.adapter.bound_graph.BoundGraph.__call__
    monkeypatch.setattr(sfi_compile.adapter.bound_graph.BoundGraph, "__call__", lambda *a: watched(call, *a))

    def watched(function, *args):
        with allocations:
            return function(*args)

    for position in range(204, 208):
        feed(compiled, cache, tokens, position, position + 1)
    assert cache.layers[0].keys.data_ptr() == address
    assert 0 < allocations.largest < cache.layers[0].keys.numel() / 10
    for layer, reference in zip(cache.layers, expected.layers, strict=True):
        assert_close((layer.keys, layer.values), (reference.keys, reference.values))


@pytest.mark.parametrize("options", [SMALL, slow(PAPER)], ids=["default", "paper"])
def test_moving_to_a_larger_buffer_keeps_the_state_and_compiles_nothing(options, monkeypatch):
    monkeypatch.setattr(growth, "_LEAST_ROOM", 5)
    monkeypatch.setattr(growth, "_ROOM_SHARE", 1000)
    model, tokens = tiny_model(), random_tokens(2, PROMPT + 30)
    compiled, cache, addresses, graphs = compile_sfi(model, **options), new_cache(model, "dynamic"), [], []

    def step(ids, **keywords):
        addresses.append(cache.layers[0].keys.untyped_storage().nbytes())
        graphs.append(unique_graphs())
        return compiled(ids, **keywords)

    check_steps(model, step, cache, tokens, options=options)
    assert len(set(addresses)) > 5 and graphs[-1] == graphs[8]


@pytest.mark.parametrize("options", [SMALL, slow(PAPER)], ids=["default", "paper"])
def test_a_fork_and_a_crop_overwrite_nobodys_positions(options):
    model, tokens, other = tiny_model(), random_tokens(1, PROMPT + 10), random_tokens(1, PROMPT + 10)
    compiled, cache = compile_sfi(model, **options), new_cache(model, "dynamic")
    expected, _ = check_steps(model, compiled, "dynamic", tokens, options=options)
    decode(model, compiled, cache, tokens[:, : PROMPT + 4], PROMPT)
    for position in range(PROMPT + 4, PROMPT + 10):
        fork = copy.copy(cache)
        fork.layers = [copy.copy(layer) for layer in cache.layers]
        assert_close(feed(compiled, cache, tokens, position, position + 1), expected[:, position - PROMPT])
        if position % 2:
            fork.crop(-3)
        dense = feed(model, copy.deepcopy(fork), other, position, position + 1)
        assert_close(feed(compiled, fork, other, position, position + 1), dense)


@pytest.mark.slow
def test_a_cache_begun_in_inference_mode_grows_outside_it():
    model, tokens = tiny_model(), random_tokens(1, PROMPT + 6)
    compiled, cache = compile_sfi(model, **SMALL), new_cache(model, "dynamic")
    with watched() as ours:
        with torch.inference_mode():
            inside = decode(model, compiled, cache, tokens[:, :-1], PROMPT)
        outside = feed(compiled, cache, tokens, PROMPT + 5, PROMPT + 6)
    ours.assert_follows(torch.cat([inside, outside[:, None]], 1), model, tokens)


@pytest.mark.parametrize("shares", ["K and V of all layers", "all layers", "K and V of each layer"])
def test_past_tensors_that_are_one_tensor_grow_apart(shares):
    def attend(layer, q, k, v, step):
        keys, values = step.cache[layer.layer_idx]
        step.cache[layer.layer_idx] = pair = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        return sdpa(q, *pair)

    model, tokens = Decoder(attend), random_tokens(ROWS, PROMPT + STEPS)
    first, second = (torch.randn_like(layer.keys[:, :, :PROMPT]) for layer in model.layers)
    past = {
        "K and V of all layers": [(first, first)] * 2,
        "all layers": [(first, second)] * 2,
        "K and V of each layer": [(first, first), (second, second)],
    }[shares]
    ours, theirs, before = list(past), list(past), copy.deepcopy(past)
    with sfi_compile.report() as report:
        logits = run(model, tokens, compile_sfi(model, preset="paper", trigger="interval"), lambda model: ours)
    assert_close(logits, run(model, tokens, model, lambda model: theirs))
    assert_close((ours, past), (theirs, before))
    assert (report.rewritten, report.steps) == (2, STEPS) and report.slow_share < 0.5
