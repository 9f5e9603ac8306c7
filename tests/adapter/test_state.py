"""State follows its cache, checks itself, and goes away with it."""

import copy
import gc
import weakref

import pytest
import torch
from decoding import (
    CACHES,
    PROMPT,
    SMALL,
    STEADY,
    assert_close,
    assert_sampled,
    compile_sfi,
    decode,
    feed,
    new_cache,
    random_tokens,
    tiny_model,
)
from naive.following import check_steps, slow

import sfi_compile
from sfi_compile.adapter.cache_state import states_of
from sfi_compile.torch_private.tensors import have_addresses


@pytest.mark.parametrize("cache", ["static", slow("dynamic")])
def test_prompts_a_b_a_give_the_same_a(cache):
    model, a, b = tiny_model(), random_tokens(1, PROMPT + 15), random_tokens(1, PROMPT + 35)
    compiled = compile_sfi(model, **SMALL)
    with sfi_compile.report() as report:
        first, _, again = (decode(model, compiled, new_cache(model, cache), tokens, PROMPT) for tokens in (a, b, a))
    assert torch.equal(first, again)
    assert_sampled(report)


@pytest.mark.parametrize("layers", [slow(1), 2])
@pytest.mark.parametrize("options", [SMALL, STEADY], ids=["default", "paper"])
def test_a_reused_cache_with_colliding_lengths_and_last_tokens(options, layers):
    """Each prompt is as long as the run before it ended, and has the same last tokens."""
    model, a, b = tiny_model(num_hidden_layers=layers), random_tokens(1, 270), random_tokens(1, 280)
    b[:, 265:270] = a[:, 265:270]
    b_before_a = torch.cat([b[:, :255], a[:, 255:260]], 1)
    compiled, cache = compile_sfi(model, **options), new_cache(model, "static")

    for tokens, prompt_length in ((a, 260), (b, 270), (b_before_a, 250), (a, 260)):
        cache.reset()
        reused = decode(model, compiled, cache, tokens, prompt_length)
        fresh, _ = check_steps(model, compiled, new_cache(model, "static"), tokens, prompt_length, options=options)
        assert_close(reused, fresh)


@pytest.mark.parametrize(("cache", "options"), [("dynamic", SMALL), slow("static", SMALL), slow("static", STEADY)])
def test_interleaved_conversations_and_a_deep_copy(cache, options):
    model, a, b = tiny_model(), random_tokens(1, PROMPT + 10), random_tokens(1, PROMPT + 10)
    compiled = compile_sfi(model, **options)
    expected = [check_steps(model, compiled, new_cache(model, cache), each, options=options)[0] for each in (a, b)]
    caches = [new_cache(model, cache), new_cache(model, cache)]
    for kv, tokens in zip(caches, (a, b), strict=True):
        feed(model, kv, tokens, 0, PROMPT)
    for at in range(PROMPT, PROMPT + 10):
        for kv, tokens, logits in zip(caches, (a, b), expected, strict=True):
            assert_close(feed(compiled, kv, tokens, at, at + 1), logits[:, at - PROMPT])
        if at == PROMPT + 4:
            assert_close(*(feed(each, copy.deepcopy(caches[0]), b, at + 1, at + 2) for each in (compiled, model)))


@pytest.mark.parametrize("cache", ["static", slow("dynamic")])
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
        decode(model, compiled, cache, random_tokens(1, PROMPT + 6), PROMPT)
        buffers = weakref.ref(next(iter(states_of(cache.layers[-1].keys).values())).buffers)
        gc.collect()
        assert buffers() is not None
        assert buffers().sketches
        del cache
        gc.collect()
        assert buffers() is None
    assert report.steps == 6
    assert_sampled(report)


def test_a_cache_started_in_inference_mode_with_a_compiled_model_used_outside_it_too():
    model, tokens = tiny_model(), random_tokens(1, PROMPT + 10)
    compiled = compile_sfi(model, **SMALL)
    with torch.inference_mode(), sfi_compile.report() as report:
        inside = decode(model, compiled, new_cache(model, "static"), tokens, PROMPT)
    assert report.steps == 10
    assert_close(check_steps(model, compiled, new_cache(model, "static"), tokens)[0], inside)


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch, though no GPU")
def test_the_check_before_a_replay_sees_moved_memory_only_where_it_looks():
    copied, weight = torch.zeros(4), torch.nn.Parameter(torch.zeros(4))
    addresses = [None, copied.data_ptr(), weight.data_ptr()]
    assert have_addresses((7, torch.ones(4), weight), addresses, [2])
    weight.data = torch.ones(4)
    assert not have_addresses((7, copied, weight), addresses, [1, 2])
