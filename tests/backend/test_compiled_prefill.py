"""Sampled prefill under `torch.compile`: in the one-liner's `generate`, and in a graph if the option is named."""

import pytest
import torch
import torch.nn.functional as F
from decoding import assert_close, compile_sfi, left_padding, new_cache, random_tokens, tiny_model
from generating import FULL, generate
from kernel_rig import DEVICE
from prefilling import FIRST_LAYER, SAMPLED, shrink_prefill, soft_model, two_layers

import sfi_compile
from sfi_compile.runtime.prefill import Sampler
from sfi_compile.runtime.prefill.sdpa import SDPA, SampledSDPA

LENGTH = 300


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch, request):
    if "full_size" not in request.node.name:
        shrink_prefill(monkeypatch)


def one_liner(model, ids, options, **settings):
    with sfi_compile.report() as report:
        output = compile_sfi(model, **options).generate(ids, max_new_tokens=1, pad_token_id=0, **FULL, **settings)
    return output.logits[0], report


@pytest.mark.parametrize("cache", ["static", "dynamic"])
@pytest.mark.parametrize("pads", [(0,), (0, 77, 250)])
def test_the_one_liner_samples_as_generate_does(cache, pads):
    model, ids = two_layers(), random_tokens(len(pads), LENGTH)
    mask = left_padding(ids, *pads)
    logits, report = one_liner(model, ids, FIRST_LAYER, attention_mask=mask, cache_implementation=cache)
    with sfi_compile.report() as expected:
        assert_close(logits, generate(model, ids, mask, 1, FIRST_LAYER).logits[0])
    assert report.prefill_read_share == expected.prefill_read_share < 0.9
    assert "dense_layers" in report.dense_prefill["model.layers.1.self_attn"]
    assert (logits[0] - model(ids[:1]).logits[0, -1]).abs().max() > 0.01


def test_the_one_liner_leaves_hidden_states_dense_and_warns_of_another_attention():
    model, ids = soft_model(), random_tokens(1, LENGTH)
    dense, mask = model(ids).logits[:, -1], torch.ones_like(ids)
    logits, report = one_liner(model, ids, SAMPLED, attention_mask=mask, output_hidden_states=True)
    assert_close(logits, dense)
    assert "inside the prompt" in report.dense_prefill["model"]
    model.set_attn_implementation("eager")
    with pytest.warns(sfi_compile.SFIWarning, match="Prefill stays dense"):
        logits, report = one_liner(model, ids, SAMPLED, attention_mask=mask)
    assert_close(logits, dense)
    assert "not scaled_dot_product_attention" in report.dense_prefill["model"]


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_forward_pass_is_sampled_only_if_the_option_is_named(compiler):
    model, ids = two_layers(), random_tokens(1, LENGTH)
    dense = model(ids).logits
    with sfi_compile.report() as report:
        assert_close(compile_sfi(model, prefill_limit=0.1)(ids).logits, dense)
    assert report.prefill_read_share == 1
    compiled = compile_sfi(model, **FIRST_LAYER, compiler=compiler)
    with sfi_compile.report() as report:
        logits = compiled(ids).logits
    assert report.prefill_read_share < 0.9 and (logits - dense).abs().max() > 0.01
    assert_close(logits[:, :32], dense[:, :32])
    if compiler == "eager":
        assert_close(logits[:, -1], generate(model, ids, None, 1, FIRST_LAYER).logits[0])


def test_a_users_loop_feeds_a_static_cache_in_chunks_of_any_width():
    model, ids = soft_model(), random_tokens(1, LENGTH + 1)
    dense = model(ids).logits
    for limit in (0, 0.1):
        compiled, cache = compile_sfi(model, **SAMPLED | {"prefill_limit": limit}), new_cache(model, "static")
        with sfi_compile.report() as report:
            logits = torch.cat(
                [compiled(part, past_key_values=cache).logits for part in ids.split([140, 160, 1], 1)], 1
            )
        assert ((logits - dense).abs().max() < 1e-3) == (report.prefill_read_share == 1) == (limit == 0)
        assert report.steps == 1


def test_a_graph_that_cannot_be_sampled_says_why():
    model, ids = soft_model(), random_tokens(1, LENGTH)
    with torch.enable_grad(), pytest.warns(sfi_compile.SFIWarning, match="gradients"):
        assert compile_sfi(model, **SAMPLED)(ids).logits.grad_fn is not None
    model.set_attn_implementation("eager")
    with pytest.warns(sfi_compile.SFIWarning, match="only scaled_dot_product_attention"):
        assert_close(compile_sfi(model, **SAMPLED)(ids).logits, model(ids).logits)


def masks(width=200, length=260):
    positions = torch.arange(length, device=DEVICE)
    ages = positions[40 : 40 + width, None] - positions
    causal, holes = ages >= 0, (positions % 50 < 45) & (positions > 44)
    yield "a prefix and spare room", causal, True
    yield "holes", causal & holes, True
    yield "padding on the right", causal & (positions < 215), True
    yield "floats", torch.where(causal & (positions > 3), 0, torch.finfo(torch.float32).min), True
    yield "a window", causal & (ages < 150), False
    yield "a bias", torch.where(causal, -0.01 * ages, -torch.inf), False
    yield "a block that sees itself", causal | ((positions < 120) & (positions[40 : 40 + width, None] > 100)), False
    yield "packed sequences", causal & (positions // 130 == positions[40 : 40 + width, None] // 130), False
    yield "one for each head", torch.stack([causal, causal & holes] * 2), False


@pytest.mark.parametrize("name", [name for name, *_ in masks()])
def test_any_mask_gives_sdpas_result_and_only_causal_ones_with_padding_are_sampled(name):
    mask, is_causal = next(rest for own, *rest in masks() if own == name)
    query, keys, values = (
        torch.randn(2, heads, count, 16, device=DEVICE) for heads, count in ((4, 200), (2, 260), (2, 260))
    )
    keys, values = keys.repeat_interleave(2, 1), values.repeat_interleave(2, 1)
    values[1, 1, 50] += 1  # so they only look repeated
    call = SDPA(query, keys, values, mask)
    assert_close(SampledSDPA(Sampler(4, 0.0))(call, "layer", 0), F.scaled_dot_product_attention(*call[:4]))
    with sfi_compile.report() as report:
        SampledSDPA(Sampler(4, 0.1))(call, "layer", 0)
    assert (report.prefill_read_share < 0.9, not report.dense_prefill) == (is_causal, is_causal)


@pytest.mark.gpu
def test_full_size_prompts_are_sampled_by_default_in_the_one_liner_and_by_name_in_a_graph():
    model = tiny_model("qwen3", torch.bfloat16, head_dim=128, max_position_embeddings=2**15, initializer_range=0.05)
    ids = random_tokens(2, 20011)
    dense = model(ids[:1], logits_to_keep=1).logits[0, -1].float()
    for rows in (1, 2):
        logits, report = one_liner(model, ids[:rows], {}, attention_mask=left_padding(ids, 0, 999)[:rows])
        assert report.prefill_read_share < 0.9 and not report.dense_prefill
        torch.testing.assert_close(logits[0], dense, rtol=0, atol=0.03)
    with sfi_compile.report() as report:
        logits = compile_sfi(model, prefill="sampled", compiler="auto")(ids[:1], logits_to_keep=1).logits
    assert report.prefill_read_share < 0.9
    torch.testing.assert_close(logits[0, -1].float(), dense, rtol=0, atol=0.03)
