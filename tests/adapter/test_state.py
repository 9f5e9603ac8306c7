"""State follows its cache, checks itself, and goes away with it."""

import copy
import gc
import weakref

import pytest
import torch
from decoding import (
    CACHES,
    SMALL,
    assert_close,
    compile_sfi,
    decode,
    feed,
    new_cache,
    random_tokens,
    tiny_model,
)

import sfi_compile
from sfi_compile.adapter import store
from sfi_compile.torch_private.tensors import have_addresses

# Nothing but the state's own check can cause a slow step here.
STEADY = {**SMALL, "max_interval": 100, "trigger": "interval", "guard": None}


@pytest.mark.parametrize("cache", CACHES)
def test_prompts_a_b_a_give_the_same_a(cache):
    model, a, b = tiny_model(), random_tokens(1, 70), random_tokens(1, 90)
    compiled = compile_sfi(model, **SMALL)
    with sfi_compile.report() as report:
        first, _, again = (decode(model, compiled, new_cache(model, cache), tokens, 55) for tokens in (a, b, a))
    assert torch.equal(first, again)
    assert report.kv_read_share < 0.95


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("layout", ["indexed", "packed"])
def test_a_reused_cache_with_colliding_lengths_and_last_tokens(layout, layers):
    """Each prompt is as long as the run before it ended, and has the same last tokens."""
    model, a, b = tiny_model(num_hidden_layers=layers), random_tokens(1, 70), random_tokens(1, 80)
    b[:, 65:70] = a[:, 65:70]
    b_before_a = torch.cat([b[:, :55], a[:, 55:60]], 1)
    compiled, cache = compile_sfi(model, layout=layout, **STEADY), new_cache(model, "static")

    for tokens, prompt_length in ((a, 60), (b, 70), (b_before_a, 50), (a, 60)):
        cache.reset()
        with sfi_compile.report() as report:
            reused = decode(model, compiled, cache, tokens, prompt_length)
        assert report.slow_share == 1 / 10
        assert_close(reused, decode(model, compiled, new_cache(model, "static"), tokens, prompt_length))


@pytest.mark.parametrize("cache", CACHES)
def test_interleaved_conversations_and_a_deep_copy(cache):
    model, a, b = tiny_model(), random_tokens(1, 70), random_tokens(1, 70)
    compiled = compile_sfi(model, layout="packed", **STEADY)
    expected = [decode(model, compiled, new_cache(model, cache), tokens, 60) for tokens in (a, b)]
    caches = [new_cache(model, cache), new_cache(model, cache)]
    for kv, tokens in zip(caches, (a, b), strict=True):
        feed(model, kv, tokens, 0, 60)
    for step in range(10):
        for kv, tokens, logits in zip(caches, (a, b), expected, strict=True):
            assert_close(feed(compiled, kv, tokens, 60 + step, 61 + step), logits[:, step])
        if step == 4:
            assert_close(*(feed(each, copy.deepcopy(caches[0]), b, 65, 66) for each in (compiled, model)))


@pytest.mark.parametrize("cache", CACHES)
def test_a_second_turn_selects_afresh(cache):
    model, tokens = tiny_model(), random_tokens(1, 80)
    compiled, cache = compile_sfi(model, **STEADY), new_cache(model, cache)
    decode(model, compiled, cache, tokens[:, :66], 60)
    feed(model, cache, tokens, 66, 75)
    expected = feed(model, copy.deepcopy(cache), tokens, 75, 76)
    assert_close(feed(compiled, cache, tokens, 75, 76), expected)


@pytest.mark.parametrize("cache", CACHES)
def test_state_is_freed_with_the_cache(cache):
    model = tiny_model()
    compiled, cache = compile_sfi(model, compiler="auto", **SMALL), new_cache(model, cache)
    with sfi_compile.report() as report:
        decode(model, compiled, cache, random_tokens(1, 66), 60)
        buffers = weakref.ref(store.states_of(cache.layers[-1].keys)[0].buffers)
        gc.collect()
        assert buffers() is not None
        assert buffers().size_in_bytes() > buffers().state.size_in_bytes() + buffers().batch.positions.nbytes
        del cache
        gc.collect()
        assert buffers() is None
    assert report.steps == 6


def test_a_cache_started_in_inference_mode_with_a_compiled_model_used_outside_it_too():
    model, tokens = tiny_model(), random_tokens(1, 70)
    compiled = compile_sfi(model, **SMALL)
    with torch.inference_mode(), sfi_compile.report() as report:
        inside = decode(model, compiled, new_cache(model, "static"), tokens, 60)
    assert report.steps == 10
    assert_close(decode(model, compiled, new_cache(model, "static"), tokens, 60), inside)


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch, though no GPU")
def test_the_check_before_a_replay_sees_moved_memory_only_where_it_looks():
    copied, weight = torch.zeros(4), torch.nn.Parameter(torch.zeros(4))
    addresses = [None, copied.data_ptr(), weight.data_ptr()]
    assert have_addresses((7, torch.ones(4), weight), addresses, [2])
    weight.data = torch.ones(4)
    assert not have_addresses((7, copied, weight), addresses, [1, 2])
