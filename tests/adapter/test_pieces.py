"""Models that reach the backend in pieces: by graph breaks, or because their blocks are compiled one by one."""

import copy

import pytest
import torch
import transformers
from decoding import (
    BOUNDARIES,
    PAPER,
    PROMPT,
    SMALL,
    assert_close,
    assert_sampled,
    compile_sfi,
    decode,
    decode_dense,
    new_cache,
    random_tokens,
    save_checkpoint,
    sfi_options,
    tiny_model,
    unique_graphs,
)
from families import Family
from naive.following import watched
from own_decoder import ROWS, Decoder, run, written
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import sfi_compile
from sfi_compile import SFIWarning


def with_attention(model, attend):
    transformers.AttentionInterface.register(attend.__name__, attend)
    transformers.AttentionMaskInterface.register(attend.__name__, transformers.masking_utils.sdpa_mask)
    model.config._attn_implementation = attend.__name__
    return model


def break_in_the_mlp(model, **options):
    for layer in model.model.layers:
        layer.mlp.forward = torch.compiler.disable(layer.mlp.forward)
    return compile_sfi(model, **options)


def break_after_the_cache_write(model, **options):
    def attend_after_a_break(*args, **keywords):
        torch._dynamo.graph_break()
        return sdpa_attention_forward(*args, **keywords)

    return compile_sfi(with_attention(model, attend_after_a_break), **options)


def blocks_in_place(model, **options):
    for layer in model.model.layers:
        layer.compile(backend="sfi", options=sfi_options(**options))
    return model


def blocks_wrapped(model, **options):
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = compile_sfi(layer, **options)
    return model


@pytest.mark.parametrize(
    ("cut", "cache", "preset"),
    [
        *((cut, "static", "default") for cut in (break_after_the_cache_write, blocks_wrapped)),
        (blocks_in_place, "dynamic", "default"),
        *((cut, "static", "paper") for cut in (break_in_the_mlp, blocks_in_place)),
        (break_after_the_cache_write, "dynamic", "paper"),
    ],
)
@pytest.mark.slow
def test_pieces_follow_the_method_trigger_included(cut, cache, preset):
    model, tokens, options = tiny_model(), random_tokens(2, PROMPT + 12), PAPER if preset == "paper" else SMALL
    tokens[:, PROMPT + 3] = BOUNDARIES[0]
    whole, compiled, cache = copy.deepcopy(model), cut(model, **options), new_cache(model, cache)
    with torch.compiler.set_stance("force_eager"):
        model(tokens[:, :PROMPT], past_key_values=cache)
    with watched(options) as ours:
        steps = [compiled(ids.clone(), past_key_values=cache).logits for ids in tokens[:, PROMPT:].split(1, 1)]
    ours.assert_follows(torch.cat(steps, 1), whole, tokens)
    assert (ours.report.rewritten, ours.report.skipped, ours.report.steps) == (2, {}, 12)
    assert preset != "paper" or ours.report.slow_share > 2 / 12, "which the interval alone would give"


def test_blocks_that_share_one_graph_keep_their_names_and_numbers():
    def attend(layer, q, k, v, step):
        return torch.nn.functional.scaled_dot_product_attention(
            q, *written(layer, k, v, step), step.valid, enable_gqa=True
        )

    tokens, whole, blocks = random_tokens(ROWS, PROMPT + 8), Decoder(attend), Decoder(attend)
    options, graphs = {**SMALL, "dense_layers": [1]}, unique_graphs()
    for layer in blocks.layers:
        layer.compile(backend="sfi", options=sfi_options(**options))
    with sfi_compile.report() as report:
        logits = run(blocks, tokens, blocks)
    assert unique_graphs() == graphs + 1
    with sfi_compile.report() as expected:
        assert_close(logits, run(whole, tokens, compile_sfi(whole, **options)))
    assert (report.rewritten, report.skipped) == (1, {"layers.1": "it is listed in dense_layers"})
    assert str(report) == str(expected)
    assert_sampled(report)


def test_blocks_find_the_tokenizer_and_a_sliding_block_is_no_cause_for_alarm(tmp_path):
    mixed = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
    model = transformers.AutoModelForCausalLM.from_pretrained(save_checkpoint(tmp_path, 100, "gemma3_text", **mixed))
    tokens = random_tokens(1, 26)
    dense = decode_dense(model.to(tokens.device), tokens, 20)
    with sfi_compile.report() as report:
        compiled = blocks_in_place(model, strict=True, boundary_ids=None)
        assert_close(decode(compiled, compiled, new_cache(model, "static"), tokens, 20), dense)
    assert (report.rewritten, list(report.skipped)) == (1, ["model.layers.0.self_attn"])


@pytest.mark.slow
def test_a_sliding_layer_stays_exact_in_a_piece_that_does_not_show_its_cache():
    mixed = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 32}
    model, tokens = tiny_model("gemma3_text", **mixed), random_tokens(1, 44)
    dense, compiled = decode_dense(model, tokens, 28), break_after_the_cache_write(model, **PAPER, dense_layers=[1])
    cache = new_cache(model, "static")
    with torch.compiler.set_stance("force_eager"):
        model(tokens[:, :28], past_key_values=cache)
    with pytest.warns(SFIWarning, match="sliding window"), sfi_compile.report() as report:
        steps = [compiled(ids.clone(), past_key_values=cache).logits for ids in tokens[:, 28:].split(1, 1)]
    assert_close(torch.cat(steps, 1), dense)
    assert report.rewritten == 0 and "sliding" in report.skipped["model.layers.0.self_attn"]


def test_blocks_that_are_all_dense_warn_once():
    model, tokens = blocks_in_place(tiny_model("mistral", sliding_window=8)), random_tokens(1, 24)
    with pytest.warns(SFIWarning, match=r"model.layers.\*.self_attn: .*sliding window") as caught:
        decode(model, model, new_cache(model, "static"), tokens, 20)
    assert [warning.category for warning in caught].count(SFIWarning) == 1


@pytest.mark.parametrize("way_in", ["calls", "one-liner"])
@pytest.mark.slow
def test_attention_that_no_graph_shows_is_not_passed_over_in_silence(way_in):
    model, tokens = tiny_model(), random_tokens(1, 26)
    hidden = torch.compiler.disable(sdpa_attention_forward)
    compiled = compile_sfi(with_attention(model, lambda *args, **keywords: hidden(*args, **keywords)))
    with pytest.warns(SFIWarning, match="no compiled graph shows") as caught, sfi_compile.report() as report:
        if way_in == "calls":
            decode(model, compiled, new_cache(model, "static"), tokens, 20)
        else:
            compiled.generate(tokens, max_new_tokens=2)
    assert [warning.category for warning in caught].count(SFIWarning) == 1 and list(report.skipped) == ["model"]


def test_strict_raises_where_nothing_was_compiled():
    with torch.compiler.set_stance("force_eager"), pytest.raises(RuntimeError, match="no compiled graph"):
        compile_sfi(tiny_model(), strict=True).generate(random_tokens(1, 9), max_new_tokens=2)


@pytest.mark.slow
def test_a_rotary_embedding_that_breaks_the_graph_raises_no_false_alarm():
    model = tiny_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0}, hidden_size=96)
    prompt, keywords = random_tokens(1, 40), {"max_new_tokens": 8, "do_sample": False}
    with sfi_compile.report() as report:
        ids = compile_sfi(model, strict=True).generate(prompt, **keywords)
    assert torch.equal(ids, model.generate(prompt, **keywords))
    assert (report.rewritten, report.skipped, report.steps) == (2, {}, 7)


@pytest.mark.slow
def test_dense_layers_counts_the_blocks_of_an_encoder_decoder():
    model, prompt = Family("t5", "").build(), random_tokens(1, 10)
    with sfi_compile.report() as report:
        compile_sfi(model, dense_layers=[1]).generate(prompt, min_new_tokens=3, max_new_tokens=3)
    assert report.rewritten == 1
    assert report.skipped["decoder.block.1.layer.0.SelfAttention"] == "it is listed in dense_layers"
