"""The support matrix: each family equals dense under a covering budget, and follows the method under a small one."""

import contextlib
from pathlib import Path

import pytest
import torch
import transformers
from decoding import BOUNDARIES, SMALL, assert_close, assert_differs, compile_sfi, left_padding, random_tokens
from families import FAMILIES, support_table
from naive_sample import NaiveSample, record_draws
from naive_sfi import NaiveSFI
from naive_weights import naive_weights

import sfi_compile
from sfi_compile.adapter import bound_graph

PROMPT, LONG_PROMPT, STEPS = 28, 380, 8
# These have every form of scores and heads, so for time .ci/run tries the default on them alone.
_SAMPLED = ("bloom", "falcon", "gemma2", "gpt_bigcode", "gpt_oss", "llama", "mpt", "t5", "xglm")


def tokens_after(prompt_length):
    tokens = random_tokens(2, prompt_length + STEPS + 1).clamp(min=3)
    tokens[:, 0] = 1
    return tokens


def logits_of(model, tokens, cache):
    """Teacher-forced, through `generate`, which knows what each family needs."""

    def force(ids, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, tokens[:, ids.shape[1], None], 0)

    prompt = tokens[:, : -STEPS - 1]
    decoder = {"decoder_input_ids": prompt} if model.config.is_encoder_decoder else {}
    output = model.generate(
        prompt,
        attention_mask=left_padding(prompt, 0, 5),
        **decoder,
        logits_processor=transformers.LogitsProcessorList([force]),
        cache_implementation=cache,
        max_new_tokens=STEPS + 1,
        disable_compile=True,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(output.logits, 1)


@pytest.mark.parametrize(("family", "cache"), [(each, cache) for each in FAMILIES for cache in each.caches], ids=str)
@pytest.mark.slow
def test_family(family, cache, monkeypatch):
    model, tokens = family.build(), tokens_after(PROMPT)
    dense, compiled = logits_of(model, tokens, cache), compile_sfi(model, preset="classic", recent=4, compiler="auto")
    is_dense = not family.rewritten
    expected = pytest.warns(sfi_compile.SFIWarning, match=family.reason) if is_dense else contextlib.nullcontext()
    with expected, sfi_compile.report() as report:
        assert_close(logits_of(compiled, tokens, cache), dense)
    assert (report.rewritten, len(report.skipped)) == (family.rewritten, family.skipped)
    assert all(family.reason in reason for reason in report.skipped.values())
    if is_dense:
        return
    assert report.steps == STEPS and report.slow_share < 0.5

    # The budget only configures the state, so the same graphs can serve, which halves this test's time.
    method = SMALL | {"selected": 4, "guard": None}
    small = sfi_compile.Config(**method)
    state = bound_graph.CacheState
    monkeypatch.setattr(bound_graph, "CacheState", lambda config, *others: state(small, *others))
    with sfi_compile.report() as report:
        logits = logits_of(compiled, tokens, cache)
    with naive_weights(model, tokens[:, PROMPT:], report.skipped, NaiveSFI(BOUNDARIES, **method)) as naive:
        assert_close(logits, logits_of(model, tokens, cache))
    assert_differs(logits, dense)
    assert report.kv_read_share == naive.read / naive.dense_read
    assert report.steps == STEPS and report.slow_share < 0.5 and report.kv_read_share < 0.8


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(each, marks=[pytest.mark.by_hand] * (each.name not in _SAMPLED))
        for each in FAMILIES
        if each.rewritten
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_default_gives_a_familys_own_softmax_over_its_weighted_sample(family, monkeypatch):
    model, tokens, cache = family.build(), tokens_after(LONG_PROMPT), family.caches[-1]
    draws = record_draws(monkeypatch)
    with sfi_compile.report() as report:
        logits = logits_of(compile_sfi(model, selected=24, recent=128), tokens, cache)
    assert (report.rewritten, report.steps, len(draws)) == (family.rewritten, STEPS, family.rewritten * STEPS)
    assert report.kv_read_share < 0.5
    with naive_weights(model, tokens[:, LONG_PROMPT:], report.skipped, NaiveSample(draws, sink=4, recent=128)):
        assert_close(logits, logits_of(model, tokens, cache))
    assert not draws
    assert (logits - logits_of(model, tokens, cache)).abs().max() > 0.005  # ten times what counts as close


def test_the_docs_show_this_matrix():
    assert len({family.name for family in FAMILIES if family.rewritten}) >= 25
    assert support_table() in (Path(__file__).parents[2] / "docs" / "support.md").read_text()
