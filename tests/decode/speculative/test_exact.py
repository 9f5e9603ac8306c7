"""Exact mode against the uncompiled model."""

import pytest
import torch
from decoding import (
    FAMILIES,
    LAYERS,
    assert_close,
    left_padding,
    random_tokens,
    tiny_model,
)
from drafting import ROOMY, TINY, drafts_of, set_costs, without_trees
from generating import Recorder, assert_as_transformers, generate, run_uncaptured

import sfi_compile
from sfi_compile.decode.engine import forward
from sfi_compile.decode.speculative import gains, planner
from sfi_compile.decode.speculative.costs import Draft, Verification


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_is_the_dense_models_whatever_the_budget(family, rounds):
    model, prompt = tiny_model(family), random_tokens(3, 49)
    mask = left_padding(prompt, 0, 48, 9)
    mask[2, 20:24] = 0
    for options, (least, most) in ((TINY, (0, 0.15)), (ROOMY, (0.15, 0.99))):
        rounds.clear()
        with sfi_compile.report() as report:
            assert_as_transformers(model, prompt, mask, 24, options, exact=True)
        drafts = drafts_of(rounds) + drafts_of(rounds, by_model=False)
        drafted, accepted, _ = map(sum, zip(*drafts, strict=True))
        assert report.acceptance_rate == accepted / drafted and least <= report.acceptance_rate < most
        assert report.rewritten == LAYERS and report.method == "exact" and report.slow_share < 0.5
        assert report.steps >= sum(plan.draft_steps + 1 for plan, _ in rounds) > 2 * len(rounds)
    assert report.tokens_per_round > 2 and "tokens a round" in repr(report)
    assert any(len({taken for taken, *_ in results} - {0}) > 1 for _, results in rounds), "no row waits for another"


def test_ends_limits_and_penalties_inside_a_draft(rounds):
    model, prompt = tiny_model(), random_tokens(3, 45)
    mask = left_padding(prompt, 0, 11, 4)
    free = assert_as_transformers(model, prompt, mask, 30, ROOMY, exact=True).sequences[:, 45:]
    ends = {"eos_token_id": [int(free[0, 0]), int(free[1, 4]), int(free[2, 13])], "pad_token_id": 95}
    rounds.clear()
    assert_as_transformers(model, prompt, mask, 30, ROOMY, exact=True, **ends)
    assert any(taken <= accepted for _, accepted, taken in drafts_of(rounds)), "an end cut an accepted draft short"
    assert_as_transformers(model, prompt, mask, 30, ROOMY, exact=True, min_new_tokens=8, **ends)
    for new in range(1, 8):
        assert_as_transformers(model, prompt, mask, new, ROOMY, exact=True)

    rounds.clear()
    penalised = assert_as_transformers(model, prompt, mask, 30, ROOMY, exact=True, repetition_penalty=2.0)
    assert not torch.equal(penalised.sequences[:, 45:], free) and max(each[1] for each in drafts_of(rounds)) > 3

    ours, theirs = Recorder(), Recorder()
    generate(model, prompt, mask, 30, ROOMY, exact=True, streamer=ours, **ends)
    model.generate(prompt, attention_mask=mask, max_new_tokens=30, streamer=theirs, **ends)
    assert ours.calls == theirs.calls


def test_a_draft_never_passes_the_table_of_positions(rounds, monkeypatch):
    def plan_for(left, matched):
        return planner.RoundPlan(Verification(4), matched, Draft(1), 3, (0, min(max(left[1] - 1, 0), 3)), waits=True)

    model, prompt = tiny_model("gpt2", max_position_embeddings=60), random_tokens(2, 40)
    mask = left_padding(prompt, 0, 3)
    mask[1, :30] = 0
    assert_as_transformers(model, prompt, mask, 21, TINY, exact=True)
    rounds.clear()
    # Only the long row drafts, so it reaches the table's end while the other goes on.
    without_trees(monkeypatch)
    monkeypatch.setattr(planner.Planner, "plan", lambda own, left, matched, choices: plan_for(left, matched))
    assert_as_transformers(model, prompt, mask.flip(0), 21, {"preset": "dense", "max_interval": 4}, exact=True)
    assert len({sum(results[row][0] > 0 for _, results in rounds) for row in range(2)}) == 2, "one row ended first"


def test_drafts_draw_from_the_sketch_and_may_be_long(rounds, monkeypatch):
    """A draft step's logits are those of the default's step."""
    model, prompt, drafted, step = tiny_model(), random_tokens(1, 400), [], forward.Forward.__call__
    options = {"selected": 60, "recent": 128}
    expected = generate(model, prompt, None, 2, options).logits[1]
    run_uncaptured(monkeypatch)
    set_costs(monkeypatch, draft=0.001)
    monkeypatch.setattr(gains, "_PRIOR_ACCEPTANCE", 0.99)
    monkeypatch.setattr(forward.Forward, "__call__", lambda *given: (drafted.append(step(*given)), drafted[-1])[1])
    with sfi_compile.report() as report:
        assert_as_transformers(model, prompt, None, 45, options, exact=True)
    assert_close(next(each for each in drafted if each.shape[1] == 1)[:, 0], expected)
    assert rounds[0][0].draft_steps > 32 and report.bytes_read_share > report.kv_read_share
    assert 0 < report.acceptance_rate < 1 and report.slow_share < 0.5


@pytest.mark.slow
def test_every_option_leaves_the_output_alone(rounds):
    model, prompt = tiny_model(num_hidden_layers=7, initializer_range=0.1), random_tokens(2, 300)
    rates = {}
    for name, options in {
        "default": {},
        "paper": {"preset": "paper"},
        "dense": {"preset": "dense", "max_interval": 1},
        "no selection": {"selected": 0},
        "dense layers": {"selected": 0, "dense_layers": range(6)},
        "short": {"max_interval": 3},
    }.items():
        rounds.clear()
        with sfi_compile.report() as report:
            assert_as_transformers(model, prompt, None, 16, ROOMY | options, exact=True)
        rates[name] = report.acceptance_rate
        assert (report.rewritten, len(report.skipped)) == ((1, 6) if name == "dense layers" else (7, 0))
    assert rates["no selection"] < min(rates["default"], rates["paper"], rates["dense layers"])
    assert max(plan.draft_steps for plan, _ in rounds) == 2
    with pytest.raises(ValueError, match="the last attention layer is 6"):
        generate(model, prompt, options={"dense_layers": [7]}, exact=True)


def test_look_up_drafts_cost_no_fast_step_and_dense_steps_take_over_where_nothing_pays(rounds, monkeypatch):
    set_costs(monkeypatch, draft=2)
    model, prompt = tiny_model(initializer_range=0.02), random_tokens(2, 30)  # soon repeats itself
    with sfi_compile.report() as report:
        assert_as_transformers(model, prompt, None, 40, ROOMY, exact=True)
    assert report.slow_share == 1 and report.tokens_per_round > 1.2 and not drafts_of(rounds)

    set_costs(monkeypatch, draft=2, verification=20)
    rounds.clear()
    with sfi_compile.report() as report:
        assert_as_transformers(model, prompt, left_padding(prompt, 5, 0), 40, ROOMY, exact=True)
    assert not rounds and (report.steps, report.tokens_per_round, report.acceptance_rate) == (39, 1, None)


def test_a_conversation_stays_exact_on_a_cache_that_fast_steps_wrote(rounds, fed_in_prefill):
    model, prompt = tiny_model(), random_tokens(1, 40)
    first = assert_as_transformers(model, prompt, None, 12, TINY, exact=True)
    fed_in_prefill.clear()
    second = generate(model, first.sequences, None, 10, TINY, cache=first.cache)
    third = generate(model, torch.cat([second.sequences, prompt[:, :3]], 1), None, 5, TINY, cache=first.cache)
    assert_as_transformers(model, third.sequences, None, 8, TINY, exact=True, cache=first.cache)
    assert fed_in_prefill == [(1, 1), (1, 4), (1, 18)]

    with pytest.raises(KeyboardInterrupt):
        generate(model, prompt, None, 30, TINY, exact=True, cache=first.cache, streamer=Recorder(fail_at=6))
    assert_as_transformers(model, first.sequences, None, 5, TINY, exact=True, cache=first.cache)


@pytest.mark.parametrize("rows", [1, pytest.param(2, marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_other_lengths_widths_and_modes_compile_nothing(rows, rounds, monkeypatch):
    compiles, lower = [], forward.lower_own_step
    monkeypatch.setattr(forward, "lower_own_step", lambda *args: (compiles.append(1), lower(*args))[1])
    model = tiny_model()
    for length, most in ((30, 16), (700, 4), (1, 2), (40, 8), (50, 1)):
        generate(model, random_tokens(rows, length), None, 20, {**TINY, "max_interval": most}, exact=True)
    generate(model, random_tokens(rows, 30))
    assert len(compiles) == 2 and len({plan.width for plan, _ in rounds}) >= 4


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("mamba", {}, "it caches no K and V"),
        ("diffllama", {}, "does not read the K and V that it caches"),
        ("llama", {"dtype": torch.float64}, "not float16, bfloat16 or float32"),
    ],
)
def test_a_refusal_never_points_to_an_approximate_way(family, overrides, message):
    with pytest.raises(ValueError, match=f"^Exact mode cannot run this model: .*{message}.*uncompiled model.generate"):
        generate(tiny_model(family, **overrides), random_tokens(1, 20), exact=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"exact": "yes"}, "exact must be True or False"),
        ({"draft_weights": "int8"}, "draft_weights needs exact=True"),
        ({"exact": True, "draft_weights": "int8"}, "draft_weights needs a 16-bit model on a Hopper GPU"),
        ({"exakt": True}, "Did you mean 'exact'"),
        ({"exact": True, "num_beams": 2}, "The uncompiled model.generate may"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        generate(tiny_model(), random_tokens(1, 5), **arguments)


def test_the_report_counts_each_rows_rounds(rounds, monkeypatch):
    without_trees(monkeypatch)
    model, options = tiny_model(), {"sink": 2, "selected": 20, "recent": 128, "max_interval": 4}
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()  # so that every draft stands
    with sfi_compile.report() as report:
        generate(model, random_tokens(2, 300), None, 9, options, exact=True)
    assert [(plan.draft_steps, results[0][0]) for plan, results in rounds] == [(3, 4), (3, 4)]
    assert (report.steps, report.acceptance_rate, report.tokens_per_round, report.slow_share) == (8, 1, 4, 2 / 8)
    assert report.kv_read_share == (6 * 150 + 304 + 308) / sum(range(301, 309))


@pytest.mark.parametrize("new", [20, 100])
def test_drafts_that_all_fail_cost_no_more_than_the_stake(new, rounds, monkeypatch):
    set_costs(monkeypatch, draft=0.1)
    monkeypatch.setattr(planner, "_BUDGET_SHARE", 0.02)
    without_trees(monkeypatch)
    assert_as_transformers(tiny_model(), random_tokens(4, 20), None, new, TINY, exact=True)
    by_chance = sum(accepted for _, accepted, _ in drafts_of(rounds)) / 4
    assert 0 < sum(plan.draft_steps / 10 + plan.width / 100 for plan, _ in rounds) <= 0.02 * new + by_chance
