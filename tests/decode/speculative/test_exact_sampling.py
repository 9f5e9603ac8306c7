"""Sampled output of exact mode follows the dense model, however wrong the drafts are."""

import torch
from decoding import random_tokens, tiny_model
from drafting import ROOMY, TINY, drafts_of, set_costs
from generating import generate
from kernel_rig import DEVICE
from naive.distributions import ALL, chances_in_transformers, sampler_for
from scipy import stats

ROWS, PROMPT, NEW = 128, 24, 24


def p_value_of(model, sequences, settings):
    """Where each token falls within the uncompiled model's distribution is uniform."""
    logits = model(sequences).logits
    steps = range(PROMPT, sequences.shape[1])
    chances = torch.stack([chances_in_transformers(sequences[:, :at], logits[:, at - 1], settings) for at in steps], 1)
    tokens = sequences[:, PROMPT:, None]
    own, (ordered, order) = chances.gather(2, tokens), chances.sort(descending=True)
    before = (ordered.cumsum(2) - ordered).gather(2, order.argsort().gather(2, tokens))
    return stats.kstest((before + torch.rand_like(own) * own).flatten().cpu(), "uniform").pvalue * bool(own.all())


def test_the_whole_loop_follows_the_dense_model_and_gives_the_dense_loops_sample(rounds, monkeypatch):
    """A small vocabulary, so that look-ups draft too."""
    model = tiny_model(vocab_size=8, num_key_value_heads=1, num_hidden_layers=1)
    prompt, options = random_tokens(ROWS, PROMPT) % 8, {**TINY, "selected": 8, "max_interval": 4}

    def sample(options, **settings):
        torch.manual_seed(0)
        return generate(model, prompt, None, NEW, options, do_sample=True, **settings).sequences

    for draft_cost, by_model, settings in ((0.01, True, {**ALL, "top_k": 5}), (9, False, {})):
        set_costs(monkeypatch, draft_cost, verification=0.5)
        rounds.clear()
        sequences = sample(options, exact=True, **settings)
        drafts = drafts_of(rounds, by_model)
        rejections = sum(accepted < drafted for drafted, accepted, _ in drafts)
        assert rejections > 300 and sum(accepted for _, accepted, _ in drafts) > 200
        assert p_value_of(model, sequences, settings) > 1e-3
        assert p_value_of(model, sequences, {**settings, "temperature": 2.0}) < 1e-6, "the test has power"
        assert torch.equal(sequences, sample({"max_interval": 1}, **settings))


def test_shared_random_numbers_accept_nearly_as_often_as_any_coupling_could():
    rows, dense = 20000, 3 * torch.randn(96, device=DEVICE)
    drafted = dense + 0.1 * torch.randn_like(dense)
    sampler, made = sampler_for(torch.zeros(rows, 1), 96, DEVICE), torch.zeros(rows, 1, device=DEVICE).long()
    ours, theirs = (sampler.choose(logits.expand(rows, 1, -1), made) for logits in (drafted, dense))
    distance = (dense.softmax(0) - drafted.softmax(0)).abs().sum() / 2
    assert 0.9 * distance < (ours != theirs).float().mean() < 2 * distance / (1 + distance)


def test_a_sample_stands_as_often_as_a_greedy_draft(rounds):
    model, prompt, rates = tiny_model(), random_tokens(8, 300), []
    for settings in ({}, {"do_sample": True}):
        rounds.clear()
        generate(model, prompt, None, 20, {**ROOMY, "selected": 50, "max_interval": 2}, exact=True, **settings)
        rates.append(sum(accepted > 0 for _, accepted, _ in drafts_of(rounds)) / len(drafts_of(rounds)))
    assert 0.3 < rates[0] - 0.15 < rates[1] < 1
