"""Sampled output of exact mode follows the dense model, however wrong the drafts are."""

import pytest
import torch
from decoding import random_tokens, tiny_model
from distributions import ALL, chances_in_transformers, p_value, sampler_for
from drafting import TINY, drafts_of, set_costs
from generating import generate
from kernel_rig import DEVICE
from scipy import stats

from sfi_compile.decode import engine
from sfi_compile.decode.exact import acceptance, costs, drafter

ROWS, PROMPT, NEW = 128, 24, 24


def remove_the_correction(monkeypatch):
    monkeypatch.setattr(acceptance, "corrected", lambda dense, rejected: dense)


def p_values_of(model, sequences, offered, settings):
    """Two tests against the uncompiled model. `offered` [B, NEW, V] holds the chances of each place's draft, or 0."""
    logits = model(sequences).logits
    steps = range(PROMPT, sequences.shape[1])
    chances = torch.stack([chances_in_transformers(sequences[:, :at], logits[:, at - 1], settings) for at in steps], 1)
    tokens = sequences[:, PROMPT:, None]
    assert (own := chances.gather(2, tokens)).all()
    # Where each token falls within its distribution is uniform.
    ordered, order = chances.sort(descending=True)
    before = (ordered.cumsum(2) - ordered).gather(2, order.argsort().gather(2, tokens))
    uniform = stats.kstest((before + torch.rand_like(own) * own).flatten().cpu(), "uniform").pvalue
    # And tokens that the drafts overrate come no more often than they should.
    overrated = offered > chances
    expected = (chances * overrated).sum(2)
    excess = (overrated.gather(2, tokens).sum() - expected.sum()) / (expected * (1 - expected)).sum().sqrt()
    return uniform, 2 * stats.norm.sf(abs(float(excess)))


def test_the_whole_loop_follows_the_dense_model_and_only_with_the_correction(rounds, monkeypatch):
    """A small vocabulary, so that look-ups draft too."""
    model = tiny_model(vocab_size=8, num_key_value_heads=1, num_hidden_layers=1)
    prompt, options = random_tokens(ROWS, PROMPT) % 8, {**TINY, "recent": 4, "selected": 4, "max_interval": 4}
    # The newest chances that drafts were drawn with, in a tensor that replays write to as well.
    newest, offered = torch.zeros(ROWS, 15, 8, device=DEVICE), torch.zeros(ROWS, NEW + 15, 8, device=DEVICE)
    accept, count = acceptance.accept_by_rejection, drafter.Drafter.count

    def note_drafts(dense, drafted, *others):
        newest[:, : drafted.shape[1]] = drafted
        return accept(dense, drafted, *others)

    def note_round(self, plan, results, *others):
        for row, ((taken, *_), left) in enumerate(zip(results, self.transcript.left, strict=True)):
            judged = min(taken, plan.counts[row]) if plan else 0
            offered[row, NEW - left : NEW - left + judged] = newest[row, :judged]
        count(self, plan, results, *others)

    def p_values(settings):
        offered.zero_()
        engine._idle.clear()  # a kept graph would not see a patch
        torch.manual_seed(0)  # with a seed, the loop accepts in another way
        output = generate(model, prompt, None, NEW, options, exact=True, do_sample=True, **settings)
        return p_values_of(model, output.sequences, offered[:, :NEW], settings)

    monkeypatch.setattr("sfi_compile.decode.exact.parts.accept_by_rejection", note_drafts)
    monkeypatch.setattr(drafter.Drafter, "count", note_round)
    for draft_cost, by_model, settings in ((0.01, True, {**ALL, "top_k": 5}), (9, False, {})):
        set_costs(monkeypatch, draft_cost, verification=0.5)
        rounds.clear()
        assert min(p_values(settings)) > 1e-3
        drafts = drafts_of(rounds, by_model)
        rejections = sum(accepted < drafted for drafted, accepted, _ in drafts)
        assert rejections > 300 and sum(accepted for _, accepted, _ in drafts) > 200
        with monkeypatch.context() as patch:
            remove_the_correction(patch)
            assert min(p_values(settings)) < 1e-6


@pytest.mark.parametrize("is_looked_up", [False, True])
def test_each_place_of_a_draft_gives_the_dense_distribution(is_looked_up, monkeypatch):
    rows, size = 20000, 12
    dense, drafted = (torch.randn(places, size).mul(1.5).softmax(1).to(DEVICE) for places in (3, 2))
    if is_looked_up:
        drafted = torch.eye(size, device=DEVICE)[dense[:2].argmax(1)]
    sampler = sampler_for(torch.zeros(rows, 1), size, DEVICE)
    made = torch.zeros(rows, 1, dtype=torch.int64, device=DEVICE)
    drafts = sampler.draw(drafted.expand(rows, -1, -1), made + torch.arange(2, device=DEVICE))
    counts = torch.arange(rows, device=DEVICE) % 3

    def p_values():
        chances = dense.expand(rows, -1, -1), drafted.expand(rows, -1, -1)
        accepted, last = acceptance.accept_by_rejection(*chances, drafts, counts, made, sampler)
        assert (accepted[:, 0] <= counts).all()
        tokens = torch.cat([drafts, last], 1).scatter(1, accepted, last)
        reached = [tokens[accepted[:, 0] >= place, place] for place in range(3)]
        return [p_value(each, len(each) * _normalised(chances)) for each, chances in zip(reached, dense, strict=True)]

    assert min(p_values()) > 1e-3
    remove_the_correction(monkeypatch)
    assert max(p_values()[:2]) < 1e-6


def _normalised(chances):
    return chances.double() / chances.double().sum()


def test_a_seed_repeats_a_sample_whatever_the_clock_says(monkeypatch):
    model, prompt, note = tiny_model(), random_tokens(2, 2000), costs.Costs.note

    def sample(draft_seconds, **seed):
        def timed(self, part, seconds):
            note(self, part, draft_seconds if part in (costs.DRAFT, costs.SELECT) else 1)

        monkeypatch.setattr(costs.Costs, "note", timed)
        torch.manual_seed(0)
        return generate(model, prompt, None, 30, TINY, exact=True, do_sample=True, temperature=5.0, **seed).sequences

    monkeypatch.setattr(costs, "_CPU", costs._GPU)
    assert torch.equal(sample(1e-6, seed=1), sample(100, seed=1))
    assert not torch.equal(sample(1e-6), sample(100)), "without a seed, the clock changes the drafts"
