"""The cache of `sfi_compile.generate` stays right when it is copied, shared, or given to a call that fails."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from decoding import random_tokens, tiny_model
from generating import Recorder, assert_as_transformers, generate
from naive.following import slow

import sfi_compile
from sfi_compile.decode.kv_cache.cache import Cache


def next_turn(output, length=6):
    return torch.cat([output.sequences, random_tokens(len(output.sequences), length)], 1)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("fork", [copy.copy, copy.deepcopy])
@pytest.mark.slow
def test_a_copy_is_a_fork(fork, exact, fed_in_prefill):
    model = tiny_model()
    first = generate(model, random_tokens(2, 20), exact=exact)
    with torch.inference_mode():
        caches = first.cache, fork(first.cache)
    outputs = first, first
    for _ in range(2):
        fed_in_prefill.clear()
        outputs = [
            assert_as_transformers(model, next_turn(output), cache=cache, exact=exact)
            for output, cache in zip(outputs, caches, strict=True)
        ]
        assert fed_in_prefill == [(2, 7)] * 2, "both go on from what they hold"


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.slow
def test_two_threads_on_one_cache_take_turns(exact):
    model = tiny_model()
    first = generate(model, random_tokens(1, 40), exact=exact)
    turns, meeting = [next_turn(first), next_turn(first)], threading.Barrier(2)

    class Waiting(Recorder):
        def put(self, ids):
            super().put(ids)
            if len(self.calls) == 3:
                with pytest.raises(threading.BrokenBarrierError):
                    meeting.wait(2)

    def run(ids):
        return generate(model, ids, cache=first.cache, exact=exact, streamer=Waiting())

    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(run, turns))
    for ids, output in zip(turns, outputs, strict=True):
        assert torch.equal(output.sequences, model.generate(ids, max_new_tokens=10))
        assert_as_transformers(model, output.sequences, cache=first.cache, exact=exact)


def test_a_streamer_cannot_use_the_cache_of_its_own_call():
    model = tiny_model()
    first = generate(model, random_tokens(1, 20))

    class Meddling(Recorder):
        def put(self, ids):
            with pytest.raises(ValueError, match="in use by a call that has not returned"):
                generate(model, first.sequences, cache=first.cache)
            super().put(ids)

    generate(model, next_turn(first), cache=first.cache, streamer=(streamer := Meddling()))
    assert len(streamer.calls) == 12


@pytest.mark.parametrize("exact", [False, slow(True)])
def test_a_length_that_no_memory_holds_is_refused_and_the_cache_goes_on(exact, fed_in_prefill):
    model = tiny_model()
    first = generate(model, random_tokens(1, 20), exact=exact)
    for cache in (first.cache, None):
        with pytest.raises(ValueError, match="for the prompt and max_new_tokens, would take"):
            generate(model, first.sequences, new=10**12, cache=cache, exact=exact)
    assert_as_transformers(model, next_turn(first), cache=first.cache, exact=exact)
    assert fed_in_prefill[-1] == (1, 7)


@pytest.mark.parametrize("failing", [slow(0), 1, slow(3)])
def test_running_out_of_memory_while_the_cache_grows_leaves_it_as_it_was(failing, monkeypatch, fed_in_prefill):
    model = tiny_model()
    first = generate(model, random_tokens(1, 20))
    allocations, allocate, sizes = iter(range(99)), Cache._allocate, [each.shape for each in first.cache.pools]

    def fail_once(*args):
        if next(allocations) == failing:
            raise torch.OutOfMemoryError
        return allocate(*args)

    monkeypatch.setattr(Cache, "_allocate", fail_once)
    with pytest.raises(torch.OutOfMemoryError):
        generate(model, first.sequences, new=2000, cache=first.cache)
    assert [each.shape for each in first.cache.pools] == sizes
    assert_as_transformers(model, next_turn(first), cache=first.cache)
    assert fed_in_prefill[-1] == (1, 7)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("settings", [{}, {"top_k": 0}, {"top_p": 0.9, "min_p": 0.1}], ids=str)
@pytest.mark.slow
def test_a_sample_from_nan_is_an_error_and_poisons_no_later_call(settings, exact, rounds):
    model, sampled = tiny_model(), {"do_sample": True, "seed": 0, "exact": exact, **settings}
    first = generate(model, random_tokens(2, 20), exact=exact)
    with pytest.raises(RuntimeError, match="temperature=1e-40"):
        generate(model, first.sequences, cache=first.cache, temperature=1e-40, **sampled)

    def from_position_34(module, args, keywords):
        return (args[0] * torch.where(keywords["position_ids"][..., None] < 34, 1, torch.nan),), keywords

    hook = model.model.layers[0].register_forward_pre_hook(from_position_34, with_kwargs=True)
    with hook, pytest.raises(RuntimeError, match="Cannot sample row 0: its probabilities hold NaN"):
        generate(model, first.sequences, cache=first.cache, **sampled)
    assert_as_transformers(model, next_turn(first, 2), options={"dense_layers": [1]}, cache=first.cache, exact=exact)


def test_warnings_name_the_callers_line():
    model = tiny_model(max_position_embeddings=24)
    cache = generate(model, random_tokens(1, 20), new=0).cache
    with pytest.warns(sfi_compile.SFIWarning) as caught:
        sfi_compile.generate(model, random_tokens(1, 22), max_new_tokens=5, options={"compiler": "eager"}, cache=cache)
    assert [each.filename for each in caught if each.category is sfi_compile.SFIWarning] == [__file__] * 2
