"""A low-bit cache in vLLM's pages, beside `sfi_compile.generate` on one, and beside dense attention."""

from unittest import mock

import pytest
import torch
import transformers
from coding import error_of, plant_outliers
from decoding import character_tokenizer, save_checkpoint, tiny_model
from kernel_rig import DEVICE
from prefilling import shrink_prefill
from safetensors.torch import load_file
from serving import PAPER, SAMPLED, assert_same, engine, generated, prompt_of

import sfi_compile

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
PLAIN = {"max_num_batched_tokens": 256}
K6 = PLAIN | {"kv_cache_dtype": "k6v6", "block_size": 128}
WHOLE = {"selected": 100, "recent": 128}  # which reads all of up to 432 positions
SOFT = {"head_dim": 64, "initializer_range": 0.06}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Without the balance, its codes would be of no use."""
    torch.manual_seed(0)
    character_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("planted"))
    with torch.no_grad():
        plant_outliers(tiny_model("qwen3", max_position_embeddings=512, **SOFT), 300).save_pretrained(folder)
    return str(folder)


def error_from_dense(folder, prompt, answer):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").to(DEVICE)
    logits = model(torch.tensor([prompt + answer.tokens[:-1]], device=DEVICE)).logits[0, len(prompt) - 1 :].cpu()
    return error_of(*(each - each.mean(1, keepdim=True) for each in (answer.logprobs, logits)))


@pytest.mark.parametrize(("cache_dtype", "size"), [("k6v6", 108), ("k8v6", 124)])
def test_it_gives_what_generate_does_on_one_and_vllm_counts_its_bytes(planted, logged, cache_dtype, size):
    prompt = prompt_of(252)
    with engine(planted, SAMPLED, **K6 | {"kv_cache_dtype": cache_dtype}) as served, sfi_compile.report() as report:
        answer = served.answer(prompt, 8)
        assert served.core.vllm_config.cache_config.num_gpu_blocks == 2**22 // (2 * 2 * 128 * size)
    expected, own = generated(planted, prompt, 8, SAMPLED, cache_dtype=cache_dtype)
    plain = generated(planted, prompt, 8, SAMPLED)[0]
    # A last bit can move a code or a draw.
    assert (answer.logprobs - expected.logprobs).abs().median() < 0.1 * (
        answer.logprobs - plain.logprobs
    ).abs().median()
    whole = generated(planted, prompt, 8, WHOLE, cache_dtype=cache_dtype)[0]
    assert (answer.logprobs - whole.logprobs).abs().median() > 1e-3  # the shares alone count what was scheduled
    assert report.bytes_read_share == own.bytes_read_share and report.kv_read_share < 0.6
    assert any(f"SFI keeps 2 layers' cache as {cache_dtype}" in line for line in logged)


def test_the_sketch_of_a_plain_cache_has_the_same_balance(planted):
    with engine(planted, SAMPLED, **PLAIN) as served, sfi_compile.report() as report:
        answer = served.answer(prompt := prompt_of(252), 8)
    assert_same(answer, generated(planted, prompt, 8, SAMPLED)[0], 5e-3)
    assert report.kv_read_share < 0.6


@pytest.mark.parametrize("settings", [PLAIN, K6], ids=["plain", "k6v6"])
def test_real_weights_over_dummy_ones_bring_their_balance(planted, settings):
    with engine(planted, SAMPLED, **settings) as served:
        expected = served.answer(prompt := prompt_of(252), 4)
    weights = load_file(f"{planted}/model.safetensors").items()
    with engine(planted, SAMPLED, **settings, load_format="dummy") as served, sfi_compile.report() as report:
        served.answer(prompt[:5], 2)
        served.core.apply_model(lambda model: model.load_weights(weights))  # as trainers do
        assert_same(served.answer(prompt, 4), expected, 0)
    assert report.kv_read_share < 0.7


@pytest.mark.parametrize(("settings", "bound"), [(PLAIN, 1e-4), (K6, 0.03)], ids=["plain", "k6v6"])
def test_a_running_request_and_the_prefix_cache_outlast_a_change_of_balance(tmp_path, monkeypatch, settings, bound):
    """The window's pages lie in the same memory as the codes."""
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64}
    folder, prompt, runs = save_checkpoint(tmp_path, 512, "gemma2", **layers, **SOFT), prompt_of(200), []
    forced = {"salt": "same", "trace_decode_token_ids": prompt_of(8)}
    last = 2.0 ** (torch.arange(2 * 64, device=DEVICE).view(2, 64) % 3 == 0)
    for first in (last, 1 / last):
        monkeypatch.setattr("sfi_compile.integrations.vllm.layers.balance_of", mock.Mock(side_effect=[first, last]))
        with engine(folder, {"selected": 16, "recent": 128}, **settings, enable_trace_replay=True) as served:
            served.step_until(name := served.add(prompt, 8, **forced), 2)
            served.core.collective_rpc("reload_weights")
            answers = [*served.finish(name), served.answer(prompt, 8, **forced)]
        runs.append([each.logprobs[4:] - each.logprobs[4:].mean(1, keepdim=True) for each in answers])
    assert answers[1].cached and all(error_of(*pair) < bound for pair in zip(*runs, strict=True))


def test_chunks_crowds_and_prefix_hits_stay_near_dense_in_slots_that_others_have_had(planted):
    long, other = prompt_of(385), prompt_of(300)
    with engine(planted, WHOLE | {"dense_layers": [1]}, **K6, max_model_len=512) as served:
        served.finish(*(served.add(prompt_of(30, seed), 2) for seed in range(4)))
        # The second hits a page that the first fills in the same step. Later hits leave one token, or a few.
        prompts = [long[:140], long[:129], prompt_of(1), other]
        names = [served.add(prompt, 5, salt="same") for prompt in prompts]
        served.finish(*names)
        for prompt in (long, long, long[:256] + other[:3]):
            prompts.append(prompt)
            served.step_until(name := served.add(prompt, 5, salt="same"), 2)
            names.append(name)
        answers = served.finish(*names)
    assert [each.cached for each in answers] == [0, 128, 0, 0, 128, 384, 256]
    errors = [error_from_dense(planted, *each) for each in zip(prompts, answers, strict=True)]
    assert errors.pop(2) < 1e-4 and all(1e-3 < each < 0.05 for each in errors), errors


def test_rows_that_do_not_fit_the_scratch_together_take_turns(planted, monkeypatch):
    with engine(planted, WHOLE, **K6 | {"max_num_batched_tokens": 128}, max_model_len=512) as served:
        served.answer(start := prompt_of(384), 1, salt="same")
        prompts = [start + prompt_of(count) for count in (3, 9, 20)]
        answers = served.finish(*(served.add(prompt, 2, salt="same") for prompt in prompts))
    assert all(error_from_dense(planted, *each) < 0.05 for each in zip(prompts, answers, strict=True))


def test_a_preempted_request_goes_on(planted):
    prompts = [prompt_of(124, seed) for seed in (1, 2)]
    with engine(planted, SAMPLED, **K6, num_gpu_blocks_override=4, max_model_len=256) as served:
        names, scheduler = [served.add(prompt, 9) for prompt in prompts], served.core.engine_core.engine_core.scheduler
        served.step()
        requests = list(scheduler.requests.values())
        answers = served.finish(*names)
    assert sum(each.num_preemptions for each in requests) > 0
    assert all(error_from_dense(planted, *each) < 0.05 for each in zip(prompts, answers, strict=True))


def test_drafts_are_verified_on_it_and_rejected_ones_leave_nothing(planted):
    drafts = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1, "prompt_lookup_max": 1}
    with engine(planted, WHOLE, **K6, speculative_config=drafts) as served, sfi_compile.report() as report:
        answer = served.answer(prompt := prompt_of(122), 16)
    assert 1e-3 < error_from_dense(planted, prompt, answer) < 0.05 and report.steps < 12


def test_a_sampled_prefill_reads_earlier_chunks_from_it(planted, monkeypatch):
    shrink_prefill(monkeypatch)
    options, prompt = WHOLE | {"prefill": "sampled", "prefill_limit": 1e-3}, prompt_of(400)
    with engine(planted, options, **K6) as served, sfi_compile.report() as report:
        answer, _ = served.finish(served.add(prompt, 2), served.add(prompt_of(9), 2))
    assert report.prefill_read_share < 0.99 and error_from_dense(planted, prompt, answer) < 0.1


def test_windows_keep_the_models_dtype_in_pages_that_pad_no_codes(tmp_path, logged):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
    folder, prompt = save_checkpoint(tmp_path, 512, "gemma2", **layers, **SOFT), prompt_of(300)
    with engine(folder, WHOLE, **K6) as served:
        answers = [served.answer(prompt, 4, salt="same") for _ in range(2)]
        assert served.core.vllm_config.cache_config.num_gpu_blocks == 2**22 // (2 * 128 * 108)
    assert all(1e-4 < error_from_dense(folder, prompt, each) < 0.05 for each in answers) and answers[1].cached == 256
    assert any("SFI keeps 1 layers' cache as k6v6" in line for line in logged)


def test_fast_has_it_on_a_gpu_unless_another_dtype_or_smaller_pages_are_named(planted, logged, monkeypatch):
    choose = sfi_compile.Config.cache_dtype_on
    monkeypatch.setattr(sfi_compile.Config, "cache_dtype_on", lambda config, device_type: choose(config, "cuda"))
    for cache_dtype, block_size in (("auto", 128), ("float16", 128), ("auto", 16)):
        logged.clear()
        settings = K6 | {"kv_cache_dtype": cache_dtype, "dtype": "float16", "block_size": block_size}
        with engine(planted, WHOLE | {"preset": "fast"}, **settings) as served:
            assert error_from_dense(planted, prompt_of(60), served.answer(prompt_of(60), 3)) < 0.05
        assert any("k6v6" in line for line in logged) == ((cache_dtype, block_size) == ("auto", 128))


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs a CPU or two GPUs")
def test_two_workers_each_keep_their_own_heads_codes(planted):
    with engine(planted, WHOLE, **K6, tensor_parallel_size=2) as served:
        answers = [served.answer(prompt_of(140), 3, salt="same") for _ in range(2)]
        assert served.core.vllm_config.cache_config.num_gpu_blocks == 2**22 // (2 * 128 * 108)
    assert all(1e-3 < error_from_dense(planted, prompt_of(140), each) < 0.05 for each in answers) and answers[1].cached


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        (PAPER, {}, "the paper's method needs"),
        (SAMPLED, {"block_size": 16}, "multiple of 128"),
        (None, {}, "kv_cache_dtype not supported"),
    ],
    ids=["paper", "small pages", "another backend"],
)
def test_what_cannot_read_it_is_refused_at_the_start(planted, options, settings, message):
    with pytest.raises(ValueError, match=message), engine(planted, options, **K6 | settings):
        pass


@pytest.mark.gpu
@pytest.mark.compiles_long
def test_half_precision_with_the_compiler_and_flash_attention(tmp_path, replays):
    folder = save_checkpoint(tmp_path, 2**15, "qwen3", head_dim=128, initializer_range=0.05)
    settings = {"dtype": "bfloat16", "compilation_config": {}, "enable_trace_replay": True, "block_size": 128}
    settings |= {"kv_cache_memory_bytes": 2**28, "max_num_batched_tokens": 4096}
    runs = []
    for options in (None, {"preset": "fast"}):
        with engine(folder, options, **settings) as served, sfi_compile.report() as report:
            runs.append([])
            for sizes in ((70, 20011, 2500), (20011, 2500)):
                forced = {"salt": "same", "trace_decode_token_ids": prompt_of(24)}
                runs[-1] += served.finish(*(served.add(prompt_of(size), 24, **forced) for size in sizes))
    kls = [(d.logprobs.exp() * (d.logprobs - s.logprobs)).sum(1).mean() for d, s in zip(*runs, strict=True)]
    assert max(kls[0], kls[2], kls[4]) < 3e-4 and max(kls) < 5e-3, kls
    assert report.kv_read_share < 0.5 and report.prefill_read_share < 0.9 and replays and runs[1][3].cached
