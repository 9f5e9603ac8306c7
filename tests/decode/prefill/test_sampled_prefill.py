"""Sampled prefill in `generate`: what it computes, where it stays dense, and what its cache remembers."""

import copy

import pytest
import torch
from decoding import assert_close, left_padding, random_tokens, tiny_model
from families import Family
from generating import generate
from kernel_rig import DEVICE
from prefilling import FIRST_LAYER, SAMPLED, shrink_prefill, soft_model, softened, two_layers

import sfi_compile
from sfi_compile.runtime import prefill
from sfi_compile.runtime.prefill import Span

DENSE = {"preset": "dense"}
LENGTH = 400


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch, request):
    if "full_size" not in request.node.name:
        shrink_prefill(monkeypatch)


def first_logits(model, ids, options, mask=None, **settings):
    with sfi_compile.report() as report:
        output = generate(model, ids, torch.ones_like(ids) if mask is None else mask, 1, options, **settings)
    return output.logits[0], report, output.cache


def gap(one, other):
    return (one - other).abs().max().item()


def test_a_lower_limit_reads_more_and_comes_nearer_to_dense():
    model, ids = soft_model(), random_tokens(2, LENGTH)
    dense = model(ids).logits[:, -1]
    runs = [first_logits(model, ids, SAMPLED | {"prefill_limit": limit}) for limit in (0.1, 1e-3, 0)]
    shares, gaps = [report.prefill_read_share for _, report, _ in runs], [gap(each[0], dense) for each in runs]
    assert shares[0] < 0.7 and shares[0] < shares[1] < shares[2] == 1
    assert gaps[0] > gaps[1] > 1e-3 > gaps[2]
    assert not runs[0][1].dense_prefill and f"{shares[0]:.1%}" in repr(runs[0][1])


def test_a_row_does_not_depend_on_its_batch_its_padding_its_pages_or_the_passes():
    model, ids = two_layers(), random_tokens(3, LENGTH)
    pads = (0, 130, 370)
    together, report, cache = first_logits(model, ids, FIRST_LAYER, left_padding(ids, *pads))
    assert cache.page_table.is_paged and report.prefill_read_share < 0.9
    for row, pad in enumerate(pads):
        alone = first_logits(model, ids[row, None, pad:], FIRST_LAYER, prefill_chunk_size=[192, None, None][row])[0]
        assert_close(together[row], alone[0])
        assert (gap(alone, model(ids[row, None, pad:]).logits[:, -1]) > 0.01) == (row < 2)


def test_a_long_turn_after_a_cached_prefix_is_sampled_and_a_short_one_is_not():
    model, ids = soft_model(), random_tokens(1, LENGTH)
    cache = first_logits(model, ids[:, :203], DENSE)[2]
    dense = model(ids).logits[:, -1]
    whole, report, _ = first_logits(model, ids, SAMPLED | {"prefill_limit": 0}, cache=copy.copy(cache))
    assert_close(whole, dense)
    sampled, report, _ = first_logits(model, ids, SAMPLED, cache=copy.copy(cache))
    assert report.prefill_read_share < 0.8 and 0.01 < gap(sampled, dense) < 0.5 * gap(
        dense, model(ids[:, 203:]).logits[:, -1]
    )
    short, report, _ = first_logits(model, ids[:, :240], SAMPLED, cache=cache)
    assert report.dense_prefill == {"model": prefill.TOO_SHORT} and report.prefill_read_share == 1
    assert_close(short, model(ids[:, :240]).logits[:, -1])


def test_exact_mode_trusts_nothing_that_was_sampled_even_from_a_file(tmp_path):
    model, ids = soft_model(), random_tokens(1, LENGTH)
    cache = first_logits(model, ids, SAMPLED, prefill_chunk_size=64)[2]
    sfi_compile.save_cache(model, cache, tmp_path / "cache")
    longer = torch.cat([ids, random_tokens(1, 5)], 1)
    dense = model(longer).logits[:, -1]
    trusting = generate(model, longer, None, 1, DENSE, cache=copy.copy(cache))
    assert trusting.reused_tokens == (LENGTH,) and gap(trusting.logits[0], dense) > 0.01
    for given in (cache, sfi_compile.load_cache(model, tmp_path / "cache")):
        with sfi_compile.report() as report:
            exact = generate(model, longer, None, 1, SAMPLED, cache=given, exact=True)
        assert exact.reused_tokens == (64,) and "exact mode" in report.dense_prefill["model"]
        assert_close(exact.logits[0], dense)


@pytest.mark.parametrize(
    ("options", "length", "reason"),
    [
        ({"preset": "paper"}, LENGTH, "does not sample"),
        (DENSE, LENGTH, "does not sample"),
        ({"max_interval": 1}, LENGTH, "does not sample"),
        ({"prefill": "dense"}, LENGTH, "was chosen"),
        ({}, LENGTH, "only in 16 bits on a GPU"),
        (SAMPLED, 127, "too short"),
    ],
)
def test_it_stays_dense_by_itself_and_says_why(options, length, reason):
    model, ids = soft_model(), random_tokens(1, length)
    logits, report, cache = first_logits(model, ids, options | {"prefill_limit": 0.1})
    assert_close(logits, model(ids).logits[:, -1])
    assert reason in report.dense_prefill["model"] and reason in repr(report) and report.prefill_read_share == 1
    assert cache.rows[0].exact_count == length


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("gemma2", {"attn_logit_softcapping": 2.0}, "sliding window"),
        ("gpt_oss", {}, "sliding window"),
        ("lfm2", {"layer_types": ["full_attention", "conv"]}, None),
    ],
)
def test_caps_sink_logits_windows_and_recurrent_layers_are_kept(name, settings, reason):
    mixed = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 300} if reason else {}
    model, ids = softened(Family(name, "", mixed | settings, attention="eager").build()), random_tokens(1, LENGTH)
    logits, report, _ = first_logits(model, ids, SAMPLED | {"prefill_limit": 0}, prefill_chunk_size=176)
    assert_close(logits, model(ids).logits[:, -1])
    assert [reason in each for each in report.dense_prefill.values()] == [True] * bool(reason)
    assert first_logits(model, ids, SAMPLED)[1].prefill_read_share < 0.9


def test_earlier_chunks_are_read_from_a_low_bit_cache():
    model, ids = soft_model(), random_tokens(1, LENGTH)
    assert first_logits(model, ids, SAMPLED, cache_dtype="k6v6", prefill_chunk_size=96)[1].prefill_read_share < 0.9
    logits = first_logits(model, ids, SAMPLED | {"prefill_limit": 0}, cache_dtype="k6v6", prefill_chunk_size=96)[0]
    rounded = first_logits(model, ids, DENSE, cache_dtype="k6v6", prefill_chunk_size=16)[0]
    assert 1e-4 < gap(logits, dense := model(ids).logits[:, -1]) < 3 * gap(rounded, dense)


def test_full_size_spans_leave_a_prompts_start_and_end_dense():
    assert not Span(0, 8192, 64000).sampled and not Span(8192, 16383, 16383).sampled
    assert Span(8192, 16384, 64000).sampled == range(16) and Span(100, 16000, 64000).sampled == range(16, 32)
    assert not Span(60000, 61500, 61500).sampled and Span(60000, 62000, 62000).sampled == range(3)
    for length in range(20000, 21000, 7):
        assert 256 <= length - Span(0, length, length).sampled.stop * 512 < 768


@pytest.mark.parametrize(
    "options", [{"prefill": "sparse"}, {"prefill_limit": -1}, {"preset": "paper", "prefill": "sampled"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match="prefill"):
        sfi_compile.Config(**options)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_full_size_prompts_are_sampled_by_default_and_dense_ones_are_as_transformers(dtype):
    model = tiny_model("qwen3", dtype, head_dim=128, max_position_embeddings=2**15, initializer_range=0.05)
    ids = random_tokens(1, 20011)
    expected = copy.deepcopy(model).float()(ids, logits_to_keep=1).logits[:, -1]
    rounding = gap(model(ids, logits_to_keep=1).logits[:, -1], expected)
    for options in ({"prefill": "dense"}, {"prefill_limit": 0}, {}):
        logits, report, _ = first_logits(model, ids, options | {"compiler": "auto"})
        assert (report.prefill_read_share < 0.9) == (not options) and logits.device.type == DEVICE.type
        assert gap(logits, expected) < 3 * rounding + 0.02 * (not options)
