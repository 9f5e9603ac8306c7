"""Exact mode against the uncompiled model."""

import itertools

import pytest
import torch
import transformers
from decoding import (
    FAMILIES,
    LAYERS,
    SMALL,
    SMOL,
    assert_close,
    assert_differs,
    left_padding,
    random_tokens,
    tiny_model,
)
from drafting import ROOMY, TINY, drafts_of, set_costs
from generating import Recorder, assert_as_transformers, generate, run_uncaptured
from kernel_rig import DEVICE

import sfi_compile
from sfi_compile.decode import forward
from sfi_compile.evaluation.texts import python_reference


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_is_the_dense_models_whatever_the_budget(family, rounds):
    model, prompt = tiny_model(family), random_tokens(3, 49)
    mask = left_padding(prompt, 0, 48, 9)
    mask[2, 20:24] = 0
    for options, (least, most) in ((TINY, (0, 0.1)), (ROOMY, (0.3, 0.99))):
        rounds.clear()
        with sfi_compile.report() as report:
            assert_as_transformers(model, prompt, mask, 24, options, exact=True)
        drafts = drafts_of(rounds) + drafts_of(rounds, by_model=False)
        drafted, accepted, _ = map(sum, zip(*drafts, strict=True))
        assert report.acceptance_rate == accepted / drafted and least <= report.acceptance_rate < most
        assert report.rewritten == LAYERS and report.slow_share < 0.5
        assert report.steps >= sum(plan.draft_steps + 1 for plan, _ in rounds) > 2 * len(rounds)
    assert report.tokens_per_round > 2 and "tokens a round" in repr(report)
    assert any(len({taken for taken, *_ in results} - {0}) > 1 for _, results in rounds), "no row waits for another"
    assert_differs(torch.stack(generate(model, prompt, mask, 4, TINY).logits), dense_logits(model, prompt, mask, 4))


def dense_logits(model, prompt, mask, new):
    return torch.stack(generate(model, prompt, mask, new).logits)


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
    model, prompt = tiny_model("gpt2", max_position_embeddings=60), random_tokens(2, 40)
    mask = left_padding(prompt, 0, 3)
    mask[1, :30] = 0
    assert_as_transformers(model, prompt, mask, 21, TINY, exact=True)
    rounds.clear()
    assert_as_transformers(model, prompt, mask.flip(0), 21, {**TINY, "recent": 31}, exact=True)
    assert len({sum(results[row][0] > 0 for _, results in rounds) for row in range(2)}) == 2, "one row ended first"


def test_selection_follows_the_last_accepted_token(rounds, monkeypatch):
    """A selector sees the group's summed attention, here that of the query whose output came last."""
    model, prompt, seen = tiny_model(num_key_value_heads=4), random_tokens(2, 60), []
    options = {**ROOMY, "selector": lambda step: (seen.append(step.logits[:, :, 0].clone()), step.logits[:, :, 0])[1]}
    run_uncaptured(monkeypatch)
    sequences = generate(model, prompt, None, 20, options, exact=True).sequences
    model.config._attn_implementation = "eager"
    attentions, lengths, evidence = model(sequences, output_attentions=True).attentions, [60, 60], iter(seen)
    for plan, results in rounds:
        for attention in attentions if plan.draft_steps else ():
            logits = next(evidence)
            for row in (row for row in range(2) if plan.by_model[row]):
                expected = attention[row, :, lengths[row] - 1, : lengths[row]]
                ratios = logits[row, :, : lengths[row]].softmax(-1) / expected
                assert ratios[expected > 1e-4].log().abs().max() < 0.13
        lengths = [length + taken for length, (taken, *_) in zip(lengths, results, strict=True)]
    assert len({accepted for _, accepted, _ in drafts_of(rounds)}) > 2


@pytest.mark.slow
def test_every_option_leaves_the_output_alone(rounds):
    model, prompt = tiny_model(num_hidden_layers=7), random_tokens(2, 50)
    rates = {}
    for name, options in {
        "default": {},
        "paper": {"preset": "paper"},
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
        assert_as_transformers(model, prompt, None, 40, SMALL, exact=True)
    assert report.slow_share == 1 and report.tokens_per_round > 1.2 and not drafts_of(rounds)

    set_costs(monkeypatch, draft=2, verification=20)
    rounds.clear()
    with sfi_compile.report() as report:
        assert_as_transformers(model, prompt, left_padding(prompt, 5, 0), 40, SMALL, exact=True)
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
    for length, most in ((30, 64), (700, 4), (1, 2), (40, 8), (50, 1)):
        generate(model, random_tokens(rows, length), None, 20, {**TINY, "max_interval": most}, exact=True)
    generate(model, random_tokens(rows, 30))
    assert len(compiles) == 2 and len({plan.width for plan, _ in rounds}) == 4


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
        ({"exakt": True}, "Did you mean 'exact'"),
        ({"exact": True, "num_beams": 2}, "The uncompiled model.generate may"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        generate(tiny_model(), random_tokens(1, 5), **arguments)


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.by_hand
def test_a_checkpoint_gives_its_own_tokens_though_most_drafts_fail(rounds):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).to(DEVICE)
    batch = tokenizer([python_reference("with")[:500], python_reference("while")[:300]], padding=True)
    ids, mask = (torch.tensor(each, device=DEVICE) for each in (batch.input_ids, batch.attention_mask))
    theirs = model.generate(
        ids, attention_mask=mask, max_new_tokens=14, return_dict_in_generate=True, output_logits=True
    )
    for options, (least, most) in (
        ({**TINY, "sink": 0, "max_interval": 4}, (0, 0.5)),
        ({**ROOMY, "max_interval": 8}, (0.5, 1)),
    ):
        with sfi_compile.report() as report:
            ours = generate(model, ids, mask, 14, options, exact=True)
        assert torch.equal(ours.sequences, theirs.sequences)
        torch.testing.assert_close(ours.logits, theirs.logits, rtol=0, atol=5e-3)
        assert least < report.acceptance_rate < most and report.slow_share < 0.5


def test_the_report_counts_each_rows_rounds(rounds):
    """The budget covers the context whenever it selects, so every draft stands."""
    with sfi_compile.report() as report:
        options = {"sink": 2, "selected": 14, "recent": 20, "max_interval": 4}
        generate(tiny_model(), random_tokens(2, 30), None, 10, options, exact=True)
    assert [(plan.draft_steps, results[0][0]) for plan, results in rounds] == [(0, 1), (3, 4), (3, 4)]
    assert (report.steps, report.acceptance_rate, report.tokens_per_round, report.slow_share) == (9, 1, 3, 3 / 9)
    assert report.kv_read_share == 1


def test_a_draft_step_reads_sink_selected_and_recent(rounds, monkeypatch):
    model, prompt, steps, step = tiny_model(), random_tokens(1, 50), [], forward.Forward.__call__

    def record(self, tokens, batch):
        logits = step(self, tokens, batch)
        if batch.queries is None and not batch.is_new:
            steps.append((len(rounds), int(tokens), int(batch.lengths) - 1, logits[0, 0].clone()))
        return logits

    def oldest_first(step):
        return -torch.arange(step.key_norms.shape[-1], device=DEVICE).expand_as(step.key_norms)

    monkeypatch.setattr(forward.Forward, "__call__", record)
    run_uncaptured(monkeypatch)
    options = {"sink": 2, "selected": 9, "recent": 5, "max_interval": 4, "selector": oldest_first}
    sequences = generate(model, prompt, None, 12, options, exact=True).sequences
    for _, group in itertools.groupby(steps, lambda each: each[0]):
        _, tokens, (start, *_), logits = zip(*group, strict=True)
        fed = torch.cat([sequences[:, :start], sequences.new_tensor([tokens])], 1)
        visible = torch.ones(fed.shape[1], fed.shape[1], dtype=torch.bool, device=DEVICE).tril()
        visible[start:, 11 : start - 5] = False
        assert_close(torch.stack(logits), model(fed, attention_mask=visible[None, None]).logits[0, start:])
    assert len(steps) > 6
