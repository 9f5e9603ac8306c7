"""Experts, LoRA, images, sink logits and drafts beside plain vLLM. On a GPU, in 16 bits and with vLLM's compiler."""

import importlib.util
import json
import re

import pytest
import tokenizers
import torch
import transformers
from decoding import VOCABULARY, save_checkpoint
from kernel_rig import DEVICE
from safetensors.torch import load_file, save_file
from serving import DENSE, engine, prompt_of

import sfi_compile
from sfi_compile.integrations.vllm import EXACT

pytestmark = [pytest.mark.vllm, pytest.mark.compiles_long, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
ON_GPU = DEVICE.type == "cuda"
LONG, TOKENS, OPTIONS = (3000, 24, {"selected": 256}) if ON_GPU else (250, 4, {"selected": 24, "recent": 128})
SETTINGS = {"enable_trace_replay": True, "kv_cache_memory_bytes": 2**27, "max_num_batched_tokens": 512}
SETTINGS |= {"dtype": "bfloat16", "compilation_config": {}, "block_size": None} if ON_GPU else {}
SHAPES = {"head_dim": 128 if ON_GPU else 32, "initializer_range": 0.05}


def kl_between(dense, ours):
    return float((dense.logprobs.exp() * (dense.logprobs - ours.logprobs)).sum(1).mean())


def compare(folder, start=(), request=None, own=None, noise=1e-4, **settings):
    """A short request, a long one and a long dense one stay near plain vLLM, alone and together. `own` is for SFI."""
    runs, request = [], {"trace_decode_token_ids": prompt_of(TOKENS)} | (request or {})
    short, long = ([*start, *(8 + token % 80 for token in prompt_of(length))] for length in (70, LONG))
    for options in (None, OPTIONS):
        chosen = SETTINGS | settings | (own or {} if options else {})
        with engine(folder, options, **chosen) as served, sfi_compile.report() as report:
            runs.append([served.answer(short, TOKENS, **request)])
            served.step_until(first := served.add(long, TOKENS, **request), 2)
            others = served.add(short, TOKENS, **request), served.add(long, TOKENS, **request, **DENSE)
            runs[-1] += served.finish(first, *others)
    alone, sampled, beside, asked = kls = [kl_between(*pair) for pair in zip(*runs, strict=True)]
    assert max(alone, beside, asked) < noise and sampled < 1e-2 and report.kv_read_share < 0.9, kls
    return runs[1], kls


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"], ids=["experts", "windows and sink logits"])
def test_experts_and_a_model_with_windows_and_sink_logits(tmp_path, family):
    torch.manual_seed(0)
    shapes = SHAPES | {"hidden_size": 128}
    if family == "gpt_oss":
        shapes |= {"head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 128}
    _, kls = compare(save_checkpoint(tmp_path, 4096, family, **shapes), noise=1e-3)  # a last bit can change an expert
    assert kls[1] > 0


def test_lora(tmp_path):
    from vllm.lora.request import LoRARequest

    torch.manual_seed(0)
    folder, size = save_checkpoint(tmp_path / "model", 4096, "qwen3", **SHAPES), SHAPES["head_dim"]
    forms = {"v_proj.lora_A": (8, 64), "v_proj.lora_B": (2 * size, 8), "q_proj.lora_A": (8, 64)}
    forms |= {"q_proj.lora_B": (4 * size, 8)}
    layers = [f"base_model.model.model.layers.{number}.self_attn" for number in range(2)]
    weights = {f"{layer}.{name}.weight": 0.2 * torch.randn(form) for layer in layers for name, form in forms.items()}
    save_file(weights, tmp_path / "adapter_model.safetensors")
    adapter = {"r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"], "peft_type": "LORA"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    request = {"lora": LoRARequest("own", 1, str(tmp_path))}
    answers, kls = compare(folder, request=request, enable_lora=True, max_lora_rank=8)
    with engine(folder, OPTIONS, **SETTINGS | {"enforce_eager": True}) as served:
        short = [8 + token % 80 for token in prompt_of(70)]
        assert kl_between(served.answer(short, TOKENS, trace_decode_token_ids=prompt_of(TOKENS)), answers[0]) > 1e-3
    assert kls[1] > 0


def save_gemma_with_images(folder):
    words = [
        "<pad>",
        "<start_of_image>",
        "<end_of_image>",
        "<image_soft_token>",
        *("\n" * count for count in range(1, 5)),
    ]
    ids = {word: number for number, word in enumerate([*words, *map(chr, range(33, 33 + VOCABULARY - len(words)))])}
    marks = dict(zip(("boi_token", "eoi_token", "image_token"), words[1:], strict=False))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    tokenizer.add_tokens(words[4:])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=words[0], extra_special_tokens=marks
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    transformers.Gemma3Processor(images, tokenizer, image_seq_length=16).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = SHAPES | sizes | {"head_dim": 256 if ON_GPU else 32, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
    text |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64, "eos_token_id": None}
    config = transformers.Gemma3Config(
        text_config=text | {"max_position_embeddings": 4096}, vision_config=sizes | {"image_size": 32, "patch_size": 8},
        mm_tokens_per_image=16, boi_token_index=1, eoi_token_index=2, image_token_index=3,
    )  # fmt: skip
    model = transformers.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    model.save_pretrained(folder)
    # As in Google's checkpoints, whichever names this transformers saves.
    weights = load_file(folder / "model.safetensors").items()
    named = {
        re.sub(r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name): each for name, each in weights
    }
    save_file(named, folder / "model.safetensors")
    return str(folder)


@pytest.mark.skipif(not importlib.util.find_spec("torchvision"), reason="vLLM's Gemma 3 needs torchvision")
def test_an_image_that_attends_in_both_directions(tmp_path):
    from PIL import Image

    torch.manual_seed(0)
    image = Image.fromarray(torch.randint(256, (32, 32, 3), dtype=torch.uint8).numpy())
    _, kls = compare(save_gemma_with_images(tmp_path), [9, 1], {"image": image}, limit_mm_per_prompt={"image": 1})
    assert kls[1] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("cache_dtype", ["auto", "fp8", "k6v6"])
def test_drafts_under_the_compiler_and_full_graphs(tmp_path, cache_dtype, replays):
    drafts = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    folder, own = save_checkpoint(tmp_path, 4096, "qwen3", **SHAPES), {"kv_cache_dtype": cache_dtype}
    _, kls = compare(folder, own=own, noise=1e-4 if cache_dtype == "auto" else 2e-3, speculative_config=drafts)
    assert kls[1] > 0 and replays


@pytest.mark.gpu
def test_exact_mode_under_the_compiler_and_full_graphs(tmp_path, monkeypatch):
    monkeypatch.setattr("sfi_compile.integrations.vllm.drafts._DOUBLING_TOKENS", 10**6)  # so that drafts pay
    _, kls = compare(save_checkpoint(tmp_path, 4096, "qwen3", **SHAPES), own={"speculative_config": EXACT})
    assert kls[1] < 1e-4


@pytest.mark.gpu
def test_a_step_that_samples_no_row_replays_vllms_own_attention(tmp_path):
    folder, kernels = save_checkpoint(tmp_path, 4096, "qwen3", **SHAPES), []
    with engine(folder, OPTIONS, **SETTINGS) as served:
        for length, request in ((70, {}), (LONG, DENSE), (LONG, {})):
            served.step_until(served.add(prompt_of(length), 9, **request), 3)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                served.finish()
            kernels.append({event.name for event in profile.events()})
    assert ["_attend_sampled" in each for each in kernels] == [False, False, True]
