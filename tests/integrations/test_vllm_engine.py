"""`vllm.LLM` with SFI gives what `sfi_compile.generate` gives, whatever vLLM's scheduler does."""

import pytest
import torch
import transformers
from decoding import decode_sfi, save_checkpoint
from kernel_rig import DEVICE
from serving import PAPER, SAMPLED, WHOLE, Answer, assert_same, engine, generated, prepare_environment, prompt_of

import sfi_compile

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
METHODS = pytest.mark.parametrize(("options", "length"), [(SAMPLED, 161), (PAPER, 49)], ids=["default", "paper"])


@pytest.mark.parametrize(
    ("options", "length"),
    [
        (SAMPLED, WHOLE - 3),
        (SAMPLED | {"preset": "fast", "max_interval": 4}, 170),
        (PAPER | {"boundary_ids": list(range(0, 96, 2))}, 50),
        (PAPER | {"layout": "packed"}, 50),
    ],
    ids=["default, outgrowing its budget", "fast, with slow steps", "paper", "paper with the tokenizer's boundaries"],
)
def test_a_preset_gives_the_logprobs_and_the_shares_of_generate(folder, options, length, logged):
    prompt = prompt_of(length)
    with engine(folder, options) as served, sfi_compile.report() as report:
        answer = served.answer(prompt, 10)
    expected, own = generated(folder, prompt, 10, options)
    assert_same(answer, expected)
    assert (report.rewritten, report.steps) == (2, 9) and report.kv_read_share < 0.95
    assert (report.slow_share, report.bytes_read_share) == (own.slow_share, own.bytes_read_share)
    assert (answer.logprobs - generated(folder, prompt, 10, {"max_interval": 1})[0].logprobs).abs().max() > 0.05
    assert report.method == own.method and f"method={own.method}" in logged[0]
    if "boundary_ids" in options:
        assert report.slow_share > 2 / 9  # the interval alone would give that
    assert "SFI is on in 2 of 2 attention layers, with method=" in logged[0] and "selected=" in logged[0]


def test_a_covering_budget_gives_what_dense_vllm_does_and_the_sketch_is_counted(folder):
    answers, blocks = [], []
    for options in (None, SAMPLED):
        with engine(folder, options) as served, sfi_compile.report() as report:
            answers.append(served.finish(served.add(prompt_of(40), 5), served.add(prompt_of(1), 5)))
            blocks.append(served.core.vllm_config.cache_config.num_gpu_blocks)
        assert (report.steps > 0) == (options is not None) and report.kv_read_share == 1
    for dense, ours in zip(*answers, strict=True):
        assert_same(ours, dense)
    assert blocks[1] == blocks[0] * 256 // (256 + 24)


def test_sink_logits_and_a_shared_cache_are_read_as_dense_vllm_reads_them(folder, monkeypatch):
    """The models that have them need kernels that a CPU lacks, so they are added to this one."""
    prepare_environment()
    from vllm.model_executor.models import qwen3

    def attention(*arguments, prefix, layer=qwen3.Attention, **keywords):
        shared = prefix.replace(".1.", ".0.") if ".1." in prefix else None
        more = {"sinks": torch.tensor([3.0, -1, 5, 2], device=DEVICE), "kv_sharing_target_layer_name": shared}
        return layer(*arguments, prefix=prefix, **keywords, **more)

    monkeypatch.setattr(qwen3, "Attention", attention)
    answers = []
    for options in (None, SAMPLED):
        with engine(folder, options) as served, sfi_compile.report() as report:
            answers.append(served.answer(prompt_of(20), 4))
    assert_same(*answers)
    assert (report.rewritten, report.steps) == (2, 3)
    assert (answers[0].logprobs - generated(folder, prompt_of(20), 4, SAMPLED)[0].logprobs).abs().max() > 0.05


@METHODS
def test_a_request_is_the_same_alone_in_a_crowd_and_after_a_prefix_hit(folder, options, length):
    prompt, other = prompt_of(length), prompt_of(length + 9)
    with engine(folder, options) as served:
        alone = served.answer(prompt, 7, salt="shared")
        # Rows join and leave before it, beside it and after it. Two share their pages, and one is prefilled in chunks.
        served.step_until(served.add(prompt_of(9), 4), 2)
        first = served.add(prompt, 7, salt="shared")
        served.step_until(first, 3)
        names = first, served.add(other, 4), served.add(prompt, 7, salt="shared"), served.add(prompt_of(1), 3)
        hit, beside, again, _ = served.finish(*names)
        branched = served.answer(prompt[:-12] + other[:20], 4, salt="shared")
    assert_same(alone, generated(folder, prompt, 7, options)[0])
    assert (alone.cached, hit.cached, again.cached) == (0, length - 1, length - 1) and branched.cached > 0
    assert_same(hit, alone)
    assert_same(again, alone)
    assert_same(beside, generated(folder, other, 4, options)[0])
    assert_same(branched, generated(folder, prompt[:-12] + other[:20], 4, options)[0])


@METHODS
def test_a_cancelled_request_leaves_nothing_in_its_slot_or_its_pages(folder, options, length):
    """The next one is as long as the cancelled one had grown, so that it could pass for it."""
    with engine(folder, options, max_num_seqs=1, max_model_len=192, num_gpu_blocks_override=13) as served:
        served.step_until(cancelled := served.add(prompt_of(length), 20), 4)
        served.core.abort_request([cancelled])
        answer = served.answer(prompt := prompt_of(length + 4), 5)
    assert_same(answer, generated(folder, prompt, 5, options)[0])


@pytest.mark.parametrize(
    ("options", "length"), [(SAMPLED, 92), (SAMPLED, 172), (PAPER, 44)], ids=["covering", "default", "paper"]
)
def test_a_preempted_request_goes_on_from_its_tokens_so_far(folder, options, length, monkeypatch):
    """vLLM prefills those tokens again, densely. If SFI had left nothing out, that changes nothing."""
    prompts, blocks = [prompt_of(length, seed) for seed in (1, 2)], 2 * (length // 16 + 1) + 2
    settings = {"num_gpu_blocks_override": blocks, "max_model_len": 16 * (blocks - 1), "enable_prefix_caching": False}
    with engine(folder, options, max_num_batched_tokens=384, **settings) as served:
        names, lengths = [served.add(prompt, 9) for prompt in prompts], []
        scheduler = served.core.engine_core.engine_core.scheduler
        while served.core.has_unfinished_requests():
            served.step()
            lengths += [
                each.num_output_tokens for each in scheduler.requests.values() if each.status.name == "PREEMPTED"
            ]
        first, second = served.finish(*names)
    # On a GPU the batch's size changes the rounding, which can move a weight by one of its 8 bits.
    assert_same(first, generated(folder, prompts[0], 9, options)[0], 5e-4 if DEVICE.type == "cpu" else 5e-3)
    assert 2 < (kept := lengths[-1]) < 7
    whole = generated(folder, prompts[1], 9, options)[0]
    rest = generated(folder, prompts[1] + whole.tokens[:kept], 9 - kept, options)[0]
    assert_same(second, Answer(whole.tokens[:kept] + rest.tokens, torch.cat([whole.logprobs[:kept], rest.logprobs])))
    if length + 9 <= WHOLE and options is SAMPLED:
        assert_same(second, whole)


GEMMA = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 16, "num_hidden_layers": 4}
LLAMA4 = {"attention_chunk_size": 32, "no_rope_layers": [1, 0], "interleave_moe_layer_step": 9, "num_local_experts": 2}
LFM2 = {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3, "block_auto_adjust_ff_dim": False}
LFM2 |= {"hidden_size": 128, "conv_dim": 128, "block_dim": 128, "block_ff_dim": 64, "pad_token_id": 0}


@pytest.mark.parametrize(
    ("family", "shapes", "options", "reasons"),
    [
        (
            "gemma2",
            GEMMA | {"attn_logit_softcapping": 2.0},
            PAPER | {"dense_layers": [1]},
            [
                "and 1 more dense: it attends to a sliding window",
                "1.self_attn.attn dense: it is listed in dense_layers",
            ],
        ),
        ("llama4_text", LLAMA4 | {"intermediate_size_mlp": 64}, PAPER, ["vLLM's ChunkedLocalAttention"]),
        pytest.param("lfm2", LFM2, SAMPLED, [], marks=pytest.mark.gpu),
    ],
    ids=["sliding and listed", "chunked", "recurrent"],
)
def test_other_layers_stay_vllms_and_the_log_says_why(tmp_path, logged, family, shapes, options, reasons):
    folder, length = save_checkpoint(tmp_path, 512, family, **shapes), 170 if options is SAMPLED else 40
    options = options if options is SAMPLED else options | {"boundary_ids": [1]}
    with engine(folder, options) as served, sfi_compile.report() as report:
        served.step_until(name := served.add(prompt := prompt_of(length), 6), 2)
        answer, _ = served.finish(name, served.add(prompt_of(20), 2))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").to(DEVICE)
    tokens = torch.tensor([prompt + answer.tokens[:-1]], device=DEVICE)
    if options is SAMPLED:
        expected = generated(folder, prompt, 6, options)[0].logprobs[1:]
    else:
        expected = decode_sfi(model, "dynamic", tokens, length, **options)[0][0].log_softmax(-1).cpu()
    torch.testing.assert_close(answer.logprobs[1:], expected, rtol=0, atol=2e-3)
    assert report.rewritten == 1 and report.kv_read_share < 0.95 and "SFI is on in 1 of" in logged[0]
    assert all(reason in line for reason, line in zip(reasons, logged[1:], strict=False)) and logged[len(reasons)]


def test_requests_past_the_scratch_read_everything_with_one_warning(folder, logged, monkeypatch):
    prepare_environment()
    monkeypatch.setattr("sfi_compile.integrations.vllm.layers.total_memory", lambda device: 0)
    prompts = [prompt_of(40, seed) for seed in range(2)]
    with engine(folder, PAPER, max_model_len=128) as served:
        first, second = served.finish(*(served.add(prompt, 5) for prompt in prompts))
    assert_same(first, generated(folder, prompts[0], 5, PAPER)[0])
    assert_same(second, generated(folder, prompts[1], 5, {"max_interval": 1})[0])
    assert sum("room for 128 tokens" in line for line in logged) == 1


def test_a_limit_that_is_read_whole_is_named_and_costs_no_cache(folder, logged):
    with pytest.warns(sfi_compile.SFIWarning, match="max_model_len is 512"), engine(folder, {}) as served:
        served.answer(prompt_of(5), 2)
        assert served.core.vllm_config.cache_config.num_gpu_blocks == 2**22 // (2 * 2 * 16 * 256)
    assert "reads contexts of up to 7428 tokens whole" in logged[0]


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"selectd": 3}, {}, "selectd.*selected"),
        ({}, {"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype not supported"),
        (
            {},
            {"kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}},
            "KV connector ExampleConnector",
        ),
        ({}, {"kv_sharing_fast_prefill": True}, "kv-sharing-fast-prefill"),
    ],
    ids=["option", "cache", "connector", "feature"],
)
def test_what_cannot_work_is_refused_at_the_start(folder, options, settings, message):
    with pytest.raises(ValueError, match=message), engine(folder, options, **settings):
        pass


@pytest.mark.parametrize("dtype", ["auto", "fp8"])
@pytest.mark.gpu
@pytest.mark.compiles_long
def test_half_precision_beside_flash_attention_with_the_compiler(tmp_path, dtype, replays):
    """Rounding changes what is drawn, so both are teacher-forced, and SFI has only to stay near dense."""
    folder = save_checkpoint(tmp_path, 4096, "qwen3", head_dim=128, initializer_range=0.05)
    settings = {"dtype": "bfloat16", "kv_cache_dtype": dtype, "compilation_config": {}, "enable_trace_replay": True}
    settings |= {"kv_cache_memory_bytes": 2**26, "max_num_batched_tokens": 512}
    runs = []
    for options in (None, {"selected": 512}):
        with engine(folder, options, **settings) as served, sfi_compile.report() as report:
            names = [served.add(prompt_of(size), 24, trace_decode_token_ids=prompt_of(24)) for size in (70, 3000, 2500)]
            runs.append(served.finish(*names))
    kls = [(d.logprobs.exp() * (d.logprobs - s.logprobs)).sum(1).mean() for d, s in zip(*runs, strict=True)]
    assert kls[0] < (1e-3 if dtype == "fp8" else 1e-4) and max(kls) < 5e-3, kls
    assert report.kv_read_share < 0.5 and replays
