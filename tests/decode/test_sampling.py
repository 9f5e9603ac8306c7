"""Sampled tokens follow the distribution that transformers' own logits processors give."""

import pytest
import torch
from decoding import VOCABULARY, random_tokens, sfi_options, tiny_model
from kernel_rig import DEVICE
from naive.distributions import ALL, chances_in_transformers, p_value, sampler_for
from scipy import stats

import sfi_compile


@pytest.mark.parametrize(
    "settings", [{}, *({name: value} for name, value in ALL.items()), {"top_p": 0.0}, ALL], ids=str
)
def test_each_setting_gives_transformers_distribution(settings):
    rows, logits = 20000, 2 * torch.randn(1, VOCABULARY).to(DEVICE)
    ids = logits.topk(6).indices[:, ::2]
    if settings == {"top_k": 12}:
        logits = logits.round()  # ties at the cut
    sampler = sampler_for(ids.cpu().expand(rows, -1), VOCABULARY, DEVICE, **settings)
    tokens = sampler.choose(logits.expand(rows, 1, -1), torch.zeros(rows, 1, dtype=torch.int64, device=DEVICE))

    expected = rows * chances_in_transformers(ids, logits, settings)[0]
    assert (tokens == logits.argmax()).all() if expected.max() == rows else p_value(tokens, expected) > 1e-3
    if settings:
        assert p_value(tokens, rows * logits[0].double().softmax(-1)) < 1e-6, "the test has power"


def test_every_step_of_the_loop_draws_afresh_from_its_own_logits():
    model, prompt = tiny_model(), random_tokens(1, 4).expand(64, -1)
    keywords = {"do_sample": True, "seed": 0, "return_dict_in_generate": True, "output_logits": True}
    options = sfi_options(dense_layers=[0], max_interval=1)
    output = sfi_compile.generate(model, prompt, None, 25, options, **keywords, **ALL)
    steps = enumerate(output.logits, start=4)
    chances = torch.stack([chances_in_transformers(output.sequences[:, :at], each, ALL) for at, each in steps], 1)
    tokens = output.sequences[:, 4:, None]
    assert (chances.gather(2, tokens) > 0).all()

    # Where each token falls within its own distribution is uniform, and independent from step to step.
    ordered, order = chances.sort(descending=True)
    before = (ordered.cumsum(2) - ordered).gather(2, order.argsort().gather(2, tokens))
    places = (before + torch.rand_like(before) * chances.gather(2, tokens))[..., 0].cpu()
    assert stats.kstest(places.flatten(), "uniform").pvalue > 1e-3
    assert stats.pearsonr(places[:, 1:].flatten(), places[:, :-1].flatten()).pvalue > 1e-3
