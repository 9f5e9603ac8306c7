"""What one call of `generate` leaves for the next."""

import gc
import weakref

import pytest
import torch
from decoding import PAPER, PROMPT, SMALL, assert_sampled, left_padding, random_tokens, tiny_model
from drafting import ROOMY
from generating import generate
from naive.following import slow

import sfi_compile
from sfi_compile.decode.engine import replays, state

FIRST = {"do_sample": True, "seed": 1, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.3, "eos_token_id": 5}
SECOND = {"do_sample": True, "seed": 2, "temperature": 1.6, "top_p": 1.0, "min_p": 0.05, "repetition_penalty": 1.1}
MODES = pytest.mark.parametrize(
    ("exact", "options", "length"),
    [(False, SMALL, PROMPT), slow(False, PAPER, 60), (True, ROOMY, 60)],
    ids=["default", "paper", "exact"],
)


def idle_engine(model):
    return state._idle[model.get_input_embeddings().weight]


def assert_ran(report, options):
    if options is SMALL:
        assert_sampled(report)
    else:
        assert report.slow_share < 0.9


def logits_of(model, prompt, options, **settings):
    with sfi_compile.report() as report:
        output = generate(model, prompt, None, 30, options, **settings)
    assert_ran(report, options)
    return torch.stack(output.logits)


@pytest.fixture
def captures(monkeypatch):
    seen, capture = [], replays.CapturedWork
    monkeypatch.setattr(replays, "CapturedWork", lambda *args: (seen.append(None), capture(*args))[1])
    return seen


@MODES
def test_a_call_with_other_settings_reuses_the_engine_and_sees_nothing_of_the_last(exact, options, length, rounds):
    model, prompt = tiny_model(), random_tokens(2, length)
    alone = logits_of(model, prompt, options, exact=exact, **SECOND)
    state._idle.clear()
    logits_of(model, random_tokens(2, length + 10), options, exact=exact, **FIRST)
    kept = idle_engine(model)
    assert torch.equal(logits_of(model, prompt, options, exact=exact, **SECOND), alone)
    assert idle_engine(model) is kept


@pytest.mark.gpu
@MODES
def test_another_temperature_captures_no_graph(exact, options, length, rounds, captures, replays):
    model, prompt = tiny_model(), random_tokens(2, length)
    held = generate(model, prompt, None, 200, options, exact=exact, do_sample=True, temperature=0.7, seed=0)
    assert captures
    captures.clear(), replays.clear()
    warmer = {"exact": exact, "do_sample": True, "temperature": 1.5, "seed": 0}
    with sfi_compile.report() as report:
        output = generate(model, prompt, None, 200, options, **warmer)
    assert_ran(report, options)
    # Exact mode may meet a width of draft for the first time.
    assert len(replays) > 150 and len(captures) <= 2 * exact
    assert not torch.equal(output.sequences, held.sequences)
    state._idle.clear()
    assert torch.equal(
        torch.stack(generate(model, prompt, None, 200, options, **warmer).logits), torch.stack(output.logits)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("change", ["weight in place", "new weight", "attribute"])
def test_a_kept_graph_never_serves_a_model_that_has_changed(change):
    model, prompt = tiny_model(), random_tokens(2, PROMPT)
    before, attention = logits_of(model, prompt, SMALL), model.model.layers[1].self_attn
    if change == "weight in place":
        attention.o_proj.weight.neg_()
    elif change == "new weight":
        attention.o_proj.weight.data = -attention.o_proj.weight
    else:
        attention.scaling *= 2
    after = logits_of(model, prompt, SMALL)
    state._idle.clear()
    assert torch.equal(after, logits_of(model, prompt, SMALL)) and not torch.equal(after, before)


@pytest.mark.parametrize("exact", [False, slow(True)])
def test_the_engine_holds_neither_the_cache_nor_the_model(exact):
    model = tiny_model()
    generate(model, random_tokens(2, PROMPT), options=SMALL, exact=exact)  # compiling would collect any cycle
    keys = weakref.ref(
        generate(model, random_tokens(2, PROMPT), options=SMALL, exact=exact).cache.pools[0].untyped_storage()
    )
    kept, weight = weakref.ref(idle_engine(model)), weakref.ref(model.lm_head.weight)
    assert keys() is None and kept() is not None
    del model
    gc.collect()
    assert kept() is None and weight() is None


def test_scratch_follows_the_tokens_of_a_ragged_batch():
    model, prompt = tiny_model(), random_tokens(8, 3000)
    generate(model, prompt, left_padding(prompt, 0, *[2990] * 7), 3, SMALL)
    (state,) = idle_engine(model).layers.states.values()
    assert state.shape.scratch == 4096 == state.shape.capacity
