"""Logits through the backend, against the uncompiled model and against a naive reading of the method."""

import pytest
import torch
from decoding import (
    BOUNDARIES,
    CACHES,
    FAMILIES,
    LAYERS,
    PAPER,
    PROMPT,
    SMALL,
    STEADY,
    assert_close,
    assert_differs,
    assert_sampled,
    compile_sfi,
    decode,
    decode_dense,
    decode_naive,
    decode_sfi,
    decode_with,
    feed,
    left_padding,
    new_cache,
    random_tokens,
    tiny_model,
)
from kernel_rig import DEVICE
from naive.following import check_steps, slow, watched

import sfi_compile
from examples.own_selector import attention_and_key_norm
from sfi_compile import kernels
from sfi_compile.adapter import cache_state


def check(model, cache, tokens, prompt_length=PROMPT, mask=None, options=SMALL):
    return check_steps(model, compile_sfi(model, **options), cache, tokens, prompt_length, mask, options)


def two_turns_of_padding(tokens):
    mask = left_padding(tokens, 0, 17)
    mask[0, 30:41] = 0
    return mask


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("family", ["llama", *map(slow, FAMILIES[1:])])
def test_family_follows_the_method(family, cache):
    model, tokens = tiny_model(family), random_tokens(2, PROMPT + 24)
    _, report = check(model, cache, tokens, mask=two_turns_of_padding(tokens))
    assert (report.rewritten, report.skipped, report.steps) == (LAYERS, {}, 24)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(PAPER, id="paper"),
        slow(PAPER | {"layout": "indexed", "trigger": "sentence_start"}, id="indexed"),
        slow(PAPER | {"selector": sfi_compile.PaperSelector(lambda_clip=0.9)}, id="selector object"),
        slow(PAPER | {"sink": 0, "selected": 0, "recent": 1}, id="the paper's least budget"),
        slow({"sink": 0, "selected": 0, "recent": 1}, id="least budget"),
        slow(SMALL | {"preset": "fast"}, id="fast"),
    ],
)
def test_options_follow_the_method(options):
    model, tokens = tiny_model(), random_tokens(2, PROMPT + 20)
    check(model, "static", tokens, mask=two_turns_of_padding(tokens), options=options)


@pytest.mark.parametrize("cache", ["static", slow("dynamic")])
def test_a_selector_of_ones_own(cache):
    model, tokens = tiny_model(), random_tokens(2, 80)
    mask = two_turns_of_padding(tokens)

    def same_on_slow_heads(logits, keys):
        return logits.softmax(-1).sum(1).log() - 0.1 * keys.norm(dim=-1)

    logits, report = decode_sfi(model, cache, tokens, 60, mask, **PAPER, selector=attention_and_key_norm)
    expected, naive = decode_naive(model, tokens, 60, mask, **PAPER, selector=same_on_slow_heads)
    assert_close(logits, expected)
    assert_differs(logits, decode_naive(model, tokens, 60, mask, **PAPER)[0])
    assert report.slow_share == naive.slow_head_steps / naive.head_steps < 0.9


def test_a_selectors_candidates_and_bad_scores():
    def oldest_first(step):
        return -step.candidates.cumsum(-1).expand_as(step.key_norms)

    def newest_are_nan(step):
        order = step.candidates.cumsum(-1).expand_as(step.key_norms)
        return torch.where(order <= PAPER["selected"], 0.0, torch.nan)

    model, tokens = tiny_model(), random_tokens(1, 66)
    expected, _ = decode_naive(
        model, tokens, 60, **PAPER, selector=lambda _, keys: -torch.ones(keys.shape[:2]).cumsum(1)
    )
    for selector in (oldest_first, newest_are_nan):
        assert_close(decode_sfi(model, "static", tokens, 60, **PAPER, selector=selector)[0], expected)
    with pytest.raises(ValueError, match=r"must return scores \[B, H, N\], here \[1, 2, 128\], not \[1, 2, 2, 128\]"):
        decode_sfi(model, "static", tokens, 60, preset="paper", selector=lambda step: step.logits)


@pytest.mark.parametrize("layout", [slow("indexed"), "packed"])
def test_a_short_prompt_that_outgrows_the_budget_and_its_buffers(layout):
    model, tokens = tiny_model(), random_tokens(1, 140)
    options = STEADY | {"selected": 100, "max_interval": 50}
    logits, report = decode_sfi(model, "dynamic", tokens, 2, layout=layout, **options)
    assert_close(logits, decode_naive(model, tokens, 2, **options)[0])
    assert report.slow_share == 3 / 138


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("options", "length", "steps"), [(SMALL, PROMPT + 4, 4), (PAPER, 60, 8)], ids=["default", "paper"]
)
@pytest.mark.slow
def test_triton_kernels_follow_the_method_end_to_end(options, length, steps, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(cache_state, "kernels_for", lambda device: kernels.load_kernels("triton"))
    model, tokens = tiny_model(), random_tokens(2, length + steps)
    check(model, "static", tokens, length, left_padding(tokens, 0, 17), options)


@pytest.mark.slow
def test_with_the_papers_method_each_row_of_a_padded_batch_matches_its_solo_run():
    model, tokens, pads = tiny_model(), random_tokens(3, 80), (0, 23, 57)
    together, report = decode_sfi(model, "dynamic", tokens, 60, left_padding(tokens, *pads), **PAPER)
    assert report.kv_read_share < 0.95
    for row, pad in enumerate(pads):
        alone, _ = decode_sfi(model, "dynamic", tokens[row : row + 1, pad:], 60 - pad, **PAPER)
        assert_close(together[row], alone[0])


@pytest.mark.parametrize(
    ("trigger", "cache", "slow_steps"),
    [
        slow("interval", "static", [0, 10, 20]),
        ("boundary", "static", [0, 5, 15, 22]),  # 1 and 6 come too soon after a slow step
        ("sentence_start", "dynamic", [0, 7, 17, 23]),  # so does 2
    ],
)
def test_slow_steps_are_those_of_the_schedule(trigger, slow_steps, cache):
    model, tokens = tiny_model(), random_tokens(1, 66).clamp(min=max(BOUNDARIES) + 1)
    tokens[0, [40 + step for step in (1, 5, 6, 22)]] = BOUNDARIES[0]
    compiled = compile_sfi(model, **PAPER | {"max_interval": 10, "min_interval": 4}, trigger=trigger)
    cache, shares = new_cache(model, cache), []
    feed(model, cache, tokens, 0, 40)
    with sfi_compile.report() as whole:
        for position in range(40, 66):
            with sfi_compile.report() as step:
                feed(compiled, cache, tokens, position, position + 1)
            shares.append(step.slow_share)
    assert shares == [step in slow_steps for step in range(26)]
    assert whole.slow_share == len(slow_steps) / 26


def test_max_interval_one_is_dense_on_our_kernels():
    model, tokens = tiny_model(), random_tokens(2, PROMPT + 10)
    logits, report = decode_sfi(model, "static", tokens, PROMPT, **SMALL | {"max_interval": 1})
    assert_close(logits, decode_dense(model, tokens, PROMPT))
    assert (report.rewritten, report.slow_share, report.kv_read_share) == (LAYERS, 1, 1)


def test_dense_layers_stay_dense():
    model, tokens = tiny_model(), random_tokens(1, PROMPT + 10)
    logits, report = decode_sfi(model, "static", tokens, PROMPT, dense_layers=[0], **SMALL)
    assert (report.rewritten, report.skipped) == (1, {"model.layers.0.self_attn": "it is listed in dense_layers"})
    assert_differs(logits, decode_dense(model, tokens, PROMPT))
    logits, report = decode_sfi(model, "static", tokens, PROMPT, dense_layers=[0, 1], strict=True, **SMALL)
    assert (report.rewritten, len(report.skipped)) == (0, 2)
    assert_close(logits, decode_dense(model, tokens, PROMPT))
    with pytest.raises(ValueError, match="dense_layers names layer 2, but the last attention layer is 1"):
        decode_sfi(model, "static", tokens, PROMPT, dense_layers=[2])


@pytest.mark.parametrize("dtype", [slow(torch.float16), torch.bfloat16])
def test_half_precision_is_as_near_to_float32_as_the_uncompiled_model(dtype):
    """Both of those attend over the same draws."""
    model, tokens = tiny_model(dtype=dtype), random_tokens(2, PROMPT + 20)
    with watched() as run:
        logits, report = decode_sfi(model, "static", tokens, PROMPT, **SMALL)
    eager = decode_with(run.reading(), model, tokens, PROMPT)
    exact = decode_with(run.reading(), model.float(), tokens, PROMPT)
    assert (logits - exact).norm() < 1.5 * (eager - exact).norm()
    assert_sampled(report)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.slow
def test_so_are_the_papers_fast_steps(dtype):
    model, tokens = tiny_model(dtype=dtype), random_tokens(2, 80)
    logits, report = decode_sfi(model, "static", tokens, 60, preset="paper")
    eager = decode_dense(model, tokens, 60)
    exact = decode_dense(model.float(), tokens, 60)
    assert (logits - exact).norm() < 1.5 * (eager - exact).norm()
    assert report.slow_share < 0.5


@pytest.mark.parametrize(
    ("cache", "options"), [("static", SMALL), ("dynamic", SMALL), ("static", PAPER)], ids=[*CACHES, "paper"]
)
@pytest.mark.slow
def test_inductor_gives_the_same_logits(cache, options):
    model, tokens = tiny_model(), random_tokens(2, PROMPT + 16)
    assert check(model, cache, tokens, options=options | {"compiler": "inductor"})[1].steps == 16


def test_a_float_mask_adds_its_bias():
    model, tokens, bias = tiny_model(), random_tokens(2, 70), torch.randn(2, 1, 1, 80).to(DEVICE)
    bias[1, ..., :5], bias[1, ..., 9] = -torch.inf, torch.finfo(torch.float32).min

    def biased(step_model):
        def step(ids, past_key_values):
            unwritten = torch.arange(80, device=DEVICE) > past_key_values.get_seq_length()
            mask = bias.masked_fill(unwritten, -torch.inf)
            return step_model(ids, past_key_values=past_key_values, attention_mask=mask)

        return decode(model, step, new_cache(model, "static", 80), tokens, 60)

    with sfi_compile.report() as report:
        assert_close(biased(compile_sfi(model, preset="paper", recent=5)), biased(model))
    assert report.slow_share < 0.9
