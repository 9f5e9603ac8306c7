"""Sampled prefill in vLLM's chunked prefill, beside `sfi_compile.generate` and beside vLLM's own attention."""

import time

import pytest
import torch
from decoding import save_checkpoint
from prefilling import shrink_prefill
from serving import assert_same, engine, generated, prompt_of

import sfi_compile

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
# Its steps read all of up to 324 positions.
OPTIONS = {"selected": 64, "recent": 128, "prefill": "sampled", "prefill_limit": 0.01}


def gap(one, other):
    return (one.logprobs[0] - other.logprobs[0]).abs().max()


def test_a_prompt_is_sampled_as_in_generate_and_logged_unless_its_logprobs_are_asked_for(folder, monkeypatch, logged):
    shrink_prefill(monkeypatch)
    monkeypatch.setenv("VLLM_LOG_STATS_INTERVAL", "0.05")
    prompt = prompt_of(250)
    with engine(folder, OPTIONS) as served:
        with sfi_compile.report() as report:
            answer = served.answer(prompt, 1)
        time.sleep(0.2)
        with sfi_compile.report() as scoring:
            scored = served.answer(prompt, 1, prompt_logprobs=1)
    (expected, own), (dense, _) = (generated(folder, prompt, 1, each) for each in (OPTIONS, {"preset": "dense"}))
    # A last bit can move a draw.
    assert (
        report.prefill_read_share == pytest.approx(own.prefill_read_share, abs=0.005) and own.prefill_read_share < 0.9
    )
    assert gap(answer, expected) < 0.5 * gap(answer, dense) and gap(answer, dense) > 0.01
    assert any("SFI samples the prefill" in line for line in logged)
    shares = [float(line.rpartition(" ")[2][:-1]) for line in logged if "prefill read share" in line]
    assert 40 < min(shares) < 90
    assert_same(scored, dense)
    assert "log-probabilities" in scoring.dense_prefill["model"] and scoring.prefill_read_share == 1


def test_sampled_rows_share_a_step_with_short_prompts_decoding_rows_and_a_cached_prefix(folder, monkeypatch):
    shrink_prefill(monkeypatch)
    long, short = prompt_of(230), prompt_of(21)
    with engine(folder, OPTIONS | {"prefill_limit": 0}) as served, monkeypatch.context() as patch:
        from sfi_compile.runtime.prefill import Sampler

        spans, attend = [], Sampler.attend
        patch.setattr(Sampler, "attend", lambda *given: (spans.append(given[3]), attend(*given))[1])
        served.step_until(decoding := served.add(long[:70], 6, salt="same"), 1)
        answers = served.finish(decoding, served.add(short, 2), served.add(long, 2, salt="same"))
    assert answers[2].cached == 64 and any(span.start == 64 and span.stop < 64 + 128 for span in spans)
    for answer, prompt in zip(answers, (long[:70], short, long), strict=True):
        assert_same(answer, generated(folder, prompt, len(answer.tokens), {"preset": "dense"})[0])


@pytest.mark.gpu
@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_full_size_prompts_beside_flash_attention(tmp_path, cache_dtype):
    folder = save_checkpoint(tmp_path, 2**15, "qwen3", head_dim=128, initializer_range=0.05)
    settings = {"dtype": "bfloat16", "max_num_batched_tokens": 4096, "kv_cache_memory_bytes": 2**28, "block_size": 128}
    answers, shares = [], []
    for options in (None, {"prefill_limit": 0}, {}):
        with engine(folder, options, **settings, kv_cache_dtype=cache_dtype) as served, sfi_compile.report() as report:
            names = [served.add(prompt_of(length), tokens) for length, tokens in ((50, 9), (20011, 1), (700, 1))]
            answers.append(served.finish(*names))
        shares.append(report.prefill_read_share)
    assert shares[0] == shares[1] == 1 and shares[2] < 0.9
    for dense, *ours in zip(*answers, strict=True):
        assert all(gap(each, dense) < 0.04 for each in ours) and torch.isfinite(dense.logprobs).all()
