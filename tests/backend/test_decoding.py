"""Logits through the backend, against the uncompiled model and against a naive reading of the method."""

import pytest
import torch
from decoding import (
    BOUNDARIES,
    CACHES,
    FAMILIES,
    LAYERS,
    SMALL,
    assert_close,
    assert_differs,
    compile_sfi,
    decode,
    decode_dense,
    decode_naive,
    decode_sfi,
    feed,
    left_padding,
    new_cache,
    random_tokens,
    tiny_model,
)
from kernel_rig import DEVICE

import sfi_compile
from examples.own_selector import attention_and_key_norm
from sfi_compile import kernels

PAPER = {"trigger": "boundary", "guard": None, "selector": "paper"}


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("family", FAMILIES)
def test_family_follows_the_method(family, cache):
    model, tokens = tiny_model(family), random_tokens(2, 84)
    mask = left_padding(tokens, 0, 17)
    dense = decode_dense(model, tokens, 60, mask)

    logits, report = decode_sfi(model, cache, tokens, 60, mask, **SMALL)
    expected, naive = decode_naive(model, tokens, 60, mask, **SMALL)
    assert_close(logits, expected)
    assert_differs(logits, dense)
    assert (report.rewritten, report.skipped, report.steps) == (LAYERS, {}, 24) and naive.guard_trips > 0
    assert report.slow_share == naive.slow_head_steps / naive.head_steps
    assert report.kv_read_share == naive.read / naive.dense_read


@pytest.mark.parametrize(
    ("options", "meaning"),
    [
        ({"preset": "paper"}, PAPER),
        ({"preset": "paper", "layout": "indexed", "guard": 0.4}, {**PAPER, "guard": 0.4}),
        ({"selector": sfi_compile.PaperSelector(lambda_clip=0.9)}, {"selector": "paper", "lambda_clip": 0.9}),
        ({"layout": "packed"}, {}),
        ({"guard": 0.5}, None),
        ({"drift_limit": 0.2, "selector": "paper"}, None),
        ({"trigger": "interval", "guard": None}, None),
        ({"sink": 0, "selected": 0, "recent": 1}, None),
    ],
    ids=["paper", "paper with guard", "selector object", "packed", "far", "drift", "interval", "least budget"],
)
@pytest.mark.slow
def test_options_follow_the_method(options, meaning):
    model, tokens = tiny_model(), random_tokens(2, 110)
    mask = left_padding(tokens, 0, 9)
    mask[0, 30:41] = 0  # the padding of a second turn
    logits, report = decode_sfi(model, "static", tokens, 90, mask, **SMALL | options)
    expected, naive = decode_naive(model, tokens, 90, mask, **SMALL | (options if meaning is None else meaning))
    assert_close(logits, expected)
    assert report.slow_share == naive.slow_head_steps / naive.head_steps < 0.9


def test_heads_that_never_miss_sit_out_the_trigger_in_a_long_run():
    model, tokens = tiny_model(initializer_range=0.035), random_tokens(1, 200)
    options = {**SMALL, "selected": 70, "max_interval": 3}
    logits, report = decode_sfi(model, "static", tokens, 50, **options)
    expected, naive = decode_naive(model, tokens, 50, **options)
    assert_close(logits, expected)
    assert report.slow_share == naive.slow_head_steps / naive.head_steps
    assert naive.sat_out > 0 and min(head.refreshes for head in naive.heads.values()) > 32


@pytest.mark.parametrize("cache", CACHES)
def test_a_selector_of_ones_own(cache):
    model, tokens = tiny_model(), random_tokens(2, 80)
    mask = left_padding(tokens, 0, 9)
    mask[0, 30:41] = 0

    def same_on_slow_heads(logits, keys):
        return logits.softmax(-1).sum(1).log() - 0.1 * keys.norm(dim=-1)

    logits, report = decode_sfi(model, cache, tokens, 60, mask, **SMALL, selector=attention_and_key_norm)
    expected, naive = decode_naive(model, tokens, 60, mask, **SMALL, selector=same_on_slow_heads)
    assert_close(logits, expected)
    assert_differs(logits, decode_naive(model, tokens, 60, mask, **SMALL)[0])
    assert report.slow_share == naive.slow_head_steps / naive.head_steps < 0.9


def test_a_selectors_candidates_and_bad_scores():
    def oldest_first(step):
        return -step.candidates.cumsum(-1).expand_as(step.key_norms)

    def newest_are_nan(step):
        order = step.candidates.cumsum(-1).expand_as(step.key_norms)
        return torch.where(order <= SMALL["selected"], 0.0, torch.nan)

    model, tokens = tiny_model(), random_tokens(1, 66)
    expected, _ = decode_naive(
        model, tokens, 60, **SMALL, selector=lambda _, keys: -torch.ones(keys.shape[:2]).cumsum(1)
    )
    for selector in (oldest_first, newest_are_nan):
        assert_close(decode_sfi(model, "static", tokens, 60, **SMALL, selector=selector)[0], expected)
    with pytest.raises(ValueError, match=r"must return scores \[B, H, N\], here \[1, 2, 128\], not \[1, 2, 2, 128\]"):
        decode_sfi(model, "static", tokens, 60, selector=lambda step: step.logits)


@pytest.mark.parametrize("layout", ["indexed", "packed"])
def test_a_short_prompt_that_outgrows_the_budget_and_its_buffers(layout):
    model, tokens = tiny_model(), random_tokens(1, 140)
    options = {**SMALL, "selected": 100, "max_interval": 50, "trigger": "interval", "guard": None}
    logits, report = decode_sfi(model, "dynamic", tokens, 2, layout=layout, **options)
    assert_close(logits, decode_naive(model, tokens, 2, **options)[0])
    assert report.slow_share == 3 / 138


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.slow
def test_triton_kernels_follow_the_method_end_to_end(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(kernels, "kernels_for", lambda device: kernels.load_kernels("kernel"))
    model, tokens = tiny_model(), random_tokens(2, 68)
    mask = left_padding(tokens, 0, 17)
    logits, report = decode_sfi(model, "static", tokens, 60, mask, **SMALL)
    expected, naive = decode_naive(model, tokens, 60, mask, **SMALL)
    assert_close(logits, expected)
    assert report.kv_read_share == naive.read / naive.dense_read < 1


@pytest.mark.parametrize(("preset", "cache"), [("default", "static"), ("paper", "dynamic")])
@pytest.mark.slow
def test_each_row_of_a_padded_batch_matches_its_solo_run(preset, cache):
    model, tokens, pads = tiny_model(), random_tokens(3, 80), (0, 23, 57)
    together, report = decode_sfi(model, cache, tokens, 60, left_padding(tokens, *pads), preset=preset, **SMALL)
    assert report.kv_read_share < 0.95
    for row, pad in enumerate(pads):
        alone, _ = decode_sfi(model, cache, tokens[row : row + 1, pad:], 60 - pad, preset=preset, **SMALL)
        assert_close(together[row], alone[0])


@pytest.mark.parametrize(
    ("trigger", "cache", "slow_steps"),
    [
        ("interval", "static", [0, 10, 20]),
        ("boundary", "static", [0, 5, 15, 22]),  # 1 and 6 come too soon after a slow step
        ("sentence_start", "dynamic", [0, 7, 17, 23]),  # so does 2
    ],
)
def test_slow_steps_are_those_of_the_schedule(trigger, slow_steps, cache):
    model, tokens = tiny_model(), random_tokens(1, 66).clamp(min=max(BOUNDARIES) + 1)
    tokens[0, [40 + step for step in (1, 5, 6, 22)]] = BOUNDARIES[0]
    compiled = compile_sfi(model, **SMALL | {"max_interval": 10, "min_interval": 4}, trigger=trigger, guard=None)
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
    model, tokens = tiny_model(), random_tokens(2, 70)
    logits, report = decode_sfi(model, "static", tokens, 60, **SMALL | {"max_interval": 1})
    assert_close(logits, decode_dense(model, tokens, 60))
    assert (report.rewritten, report.slow_share, report.kv_read_share) == (LAYERS, 1, 1)


def test_dense_layers_stay_dense():
    model, tokens = tiny_model(), random_tokens(1, 70)
    logits, report = decode_sfi(model, "static", tokens, 60, dense_layers=[0], **SMALL)
    assert (report.rewritten, report.skipped) == (1, {"model.layers.0.self_attn": "it is listed in dense_layers"})
    assert_differs(logits, decode_dense(model, tokens, 60))
    logits, report = decode_sfi(model, "static", tokens, 60, dense_layers=[0, 1], strict=True, **SMALL)
    assert (report.rewritten, len(report.skipped)) == (0, 2)
    assert_close(logits, decode_dense(model, tokens, 60))
    with pytest.raises(ValueError, match="dense_layers names layer 2, but the last attention layer is 1"):
        decode_sfi(model, "static", tokens, 60, dense_layers=[2])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_as_near_to_float32_as_the_uncompiled_model(dtype):
    model, tokens = tiny_model(dtype=dtype), random_tokens(2, 80)
    logits, report = decode_sfi(model, "static", tokens, 60, preset="classic")
    eager = decode_dense(model, tokens, 60)
    exact = decode_dense(model.float(), tokens, 60)
    assert (logits - exact).norm() < 1.5 * (eager - exact).norm()
    assert report.slow_share < 0.5


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.slow
def test_inductor_gives_the_same_logits(cache):
    model, tokens = tiny_model(), random_tokens(2, 76)
    logits, report = decode_sfi(model, cache, tokens, 60, compiler="inductor", layout="packed", **SMALL)
    expected, naive = decode_naive(model, tokens, 60, **SMALL)
    assert_close(logits, expected)
    assert (report.steps, report.slow_share) == (16, naive.slow_head_steps / naive.head_steps)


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
        assert_close(biased(compile_sfi(model, recent=5, layout="packed")), biased(model))
    assert report.slow_share < 0.9
