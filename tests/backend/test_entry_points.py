"""Every way in must reach SFI, or say that it did not."""

import copy
import sys

import peft
import pytest
import torch
import transformers
from decoding import (
    CACHES,
    LAYERS,
    PAPER,
    PROMPT,
    SMALL,
    assert_close,
    character_tokenizer,
    compile_sfi,
    decode,
    decode_dense,
    decode_naive,
    decode_sfi,
    left_padding,
    new_cache,
    random_tokens,
    sfi_options,
    tiny_model,
    unique_graphs,
)
from generating import lora
from kernel_rig import DEVICE
from naive.following import check_generation, check_steps, slow
from ways_in import GREEDY, compile_config, compiled_forward, in_place, wrapper

import sfi_compile
from sfi_compile import SFIWarning


def copied_wrapper(model, options):
    return copy.deepcopy(torch.compile(model, backend="sfi", options=options)).generate


def recompiled_forward(model, options):
    compiled_forward(model, {**options, "max_interval": 1})
    return compiled_forward(model, options)


def through_compile_config(model, options):
    config = compile_config(backend="sfi", mode=None, options=options)
    return lambda *args, **keywords: model.generate(*args, compile_config=config, **keywords)


def under_transformers_own_compile(way_in):
    """On a GPU, transformers compiles a model with a static cache again, with Inductor."""

    def enter(model, options):
        generate, config = way_in(model, options), compile_config(backend="eager", mode=None)
        return lambda *args, **keywords: generate(*args, compile_config=config, **keywords)

    enter.__name__ = f"{way_in.__name__}_compiled_again"
    return enter


@pytest.mark.parametrize(
    ("way_in", "cache"),
    [
        *((way_in, cache) for way_in in (wrapper, in_place, compiled_forward) for cache in (None, "static")),
        (copied_wrapper, None),
        (recompiled_forward, None),
        (through_compile_config, "static"),
        (under_transformers_own_compile(in_place), "static"),
        (under_transformers_own_compile(compiled_forward), "static"),
    ],
)
@pytest.mark.slow
def test_generate_follows_the_method(way_in, cache):
    model, prompt = tiny_model(), random_tokens(2, PROMPT)
    uncompiled = copy.deepcopy(model)
    generate = way_in(model, sfi_options(**SMALL))
    settings = GREEDY | {"attention_mask": (mask := left_padding(prompt, 0, 7)), "cache_implementation": cache}
    _, report = check_generation(uncompiled, lambda: generate(prompt, **settings), mask)
    assert (report.rewritten, report.skipped, report.steps) == (LAYERS, {}, 12)


def test_a_trigger_without_a_tokenizer_warns_once():
    model, options = tiny_model(), {"preset": "paper", "compiler": "eager"}
    with pytest.warns(SFIWarning, match="found no tokenizer") as caught, sfi_compile.report() as report:
        torch.compile(model, backend="sfi", options=options).generate(random_tokens(1, 20), **GREEDY)
    assert [warning.category for warning in caught].count(SFIWarning) == 1
    assert (report.rewritten, report.steps) == (LAYERS, 12) and report.slow_share < 0.5


@pytest.mark.parametrize("way_in", ["wrapper", slow("compile config")])
def test_no_options_at_all(way_in):
    model, prompt = tiny_model(max_position_embeddings=8192), random_tokens(1, 7500)
    with sfi_compile.report() as report:
        if way_in == "wrapper":
            output = torch.compile(model, backend="sfi").generate(prompt, **GREEDY)
        else:
            config = compile_config(backend="sfi")
            output = model.generate(prompt, compile_config=config, cache_implementation="static", **GREEDY)
    assert (report.rewritten, report.steps) == (LAYERS, 12) and report.bytes_read_share < 0.6
    assert isinstance(output.past_key_values, transformers.StaticCache) == (
        DEVICE.type == "cuda" or way_in != "wrapper"
    )


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("prompt_length", [1, 40])
@pytest.mark.slow
def test_direct_calls_do_prefill_too(cache, prompt_length):
    model, tokens = tiny_model(), random_tokens(1, prompt_length + 8)
    compiled = compile_sfi(model, strict=True)
    with sfi_compile.report() as report:
        logits = decode(compiled, compiled, new_cache(model, cache), tokens, prompt_length)
    assert_close(logits, decode_dense(model, tokens, prompt_length))
    assert (report.rewritten, report.skipped, report.steps) == (LAYERS, {}, 8)


def test_generate_keeps_the_callers_cache_and_config_and_leaves_the_model_alone():
    model, prompt = tiny_model(), random_tokens(1, 30)
    compiled, cache = compile_sfi(model), new_cache(model, "dynamic")
    before = dict(vars(model))
    config = transformers.GenerationConfig(**GREEDY)
    with sfi_compile.report() as report:
        output = compiled.generate(prompt, generation_config=config, past_key_values=cache)
    assert output.past_key_values is cache and report.steps == 12
    assert vars(model) == before and config == transformers.GenerationConfig(**GREEDY)
    with sfi_compile.report() as report:
        model.generate(prompt, **GREEDY)
    assert report.steps == 0 and "No decode step reached" in str(report)


def test_other_backends_are_left_alone():
    model = tiny_model()
    assert torch.compile(model, backend="eager").generate == model.generate
    is_raised_by_vllm = "vllm.v1.attention.backends.flex_attention" in sys.modules
    assert torch._dynamo.config.recompile_limit == (16 if is_raised_by_vllm else 8)


def test_dynamos_recompile_limit_does_not_end_in_dense():
    model, tokens = tiny_model(num_hidden_layers=1), random_tokens(1, 12)
    with torch._dynamo.config.patch(recompile_limit=2):
        steps = [decode_sfi(model, "static", tokens, 10, sink=sink)[1].steps for sink in range(4)]
    assert steps == [2] * 4


def test_a_model_with_nothing_to_rewrite_warns_once_or_raises():
    model, tokens = tiny_model("mistral", sliding_window=31), random_tokens(1, 32)
    with pytest.warns(SFIWarning, match="runs dense.*sliding window") as caught:
        logits, report = decode_sfi(model, "dynamic", tokens, 30, **SMALL)
    assert [warning.category for warning in caught].count(SFIWarning) == 1
    assert_close(logits, decode_dense(model, tokens, 30))
    assert (report.rewritten, list(report.skipped)) == (0, ["model.layers.0.self_attn", "model.layers.1.self_attn"])
    assert "dense: model.layers.0.self_attn and 1 more: it attends to a sliding window" in str(report)

    cache = new_cache(model, "static")
    with pytest.raises(RuntimeError, match="^SFI has nothing to rewrite"):
        decode(model, compile_sfi(model, strict=True), cache, tokens, 30)
    assert cache.get_seq_length() == 30


def test_embeddings_in_place_of_ids_get_the_interval_trigger():
    model, tokens = tiny_model("gpt2"), random_tokens(1, 40)
    compiled = compile_sfi(model, **PAPER)

    def step(ids, **keywords):
        return compiled(inputs_embeds=model.get_input_embeddings()(ids), **keywords)

    with pytest.warns(SFIWarning, match="sees no token ids"):
        logits = decode(model, step, new_cache(model, "static"), tokens, 30, left_padding(tokens, 0))
    assert_close(logits, decode_naive(model, tokens, 30, **PAPER, trigger="interval")[0])


def test_a_prompt_past_the_position_table_is_refused():
    compiled = compile_sfi(tiny_model("gpt2", max_position_embeddings=32))
    with pytest.raises(ValueError, match="^The prompt has 33 tokens, but the model allows at most 32"):
        compiled.generate(random_tokens(1, 33), max_new_tokens=2)


def test_bad_arguments_fail_at_torch_compile():
    model = tiny_model()
    with pytest.raises(ValueError, match="^Unknown option 'selcted'. Did you mean 'selected'"):
        model.compile(backend="sfi", options={"selcted": 8})
    with pytest.raises(ValueError, match="^Unknown mode 'reduce_overhead'. Did you mean 'reduce-overhead'"):
        torch.compile(model, backend="sfi", mode="reduce_overhead")
    with pytest.raises(ValueError, match="^Cannot load the tokenizer './no/such/folder'"):
        torch.compile(model, backend="sfi", options={"tokenizer": "./no/such/folder"})


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"selected": 8}, "'selected' belongs in options"), ({"exact": True}, "Only sfi_compile.generate")],
)
def test_the_one_liner_says_where_an_argument_belongs_and_ends_its_streamer(keywords, message):
    streamer = transformers.TextIteratorStreamer(character_tokenizer(), timeout=5)
    with pytest.raises(ValueError, match=message):
        compile_sfi(tiny_model()).generate(random_tokens(1, 9), streamer=streamer, **keywords)
    assert "".join(streamer) == ""


def test_options_may_be_a_config():
    model, config = tiny_model(), sfi_compile.Config(**sfi_options(**SMALL))
    check_steps(model, torch.compile(model, backend="sfi", options=config), "static", random_tokens(1, PROMPT + 10))


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("keywords", [{"dynamic": True}, {"fullgraph": True}], ids=str)
@pytest.mark.slow
def test_other_arguments_of_torch_compile(keywords, cache):
    model = tiny_model()
    compiled = torch.compile(model, backend="sfi", options=sfi_options(**SMALL), **keywords)
    for rows, length in ((2, PROMPT), (3, PROMPT - 13)):
        check_steps(model, compiled, cache, random_tokens(rows, length + 8), length)


@pytest.mark.parametrize("way", [in_place, slow(compiled_forward)])
def test_an_adapters_wrapper_that_is_compiled_in_place_generates_with_sfi(way):
    model, prompt = peft.get_peft_model(tiny_model(), lora()).eval(), random_tokens(1, PROMPT)
    uncompiled, options, settings = (
        copy.deepcopy(model),
        sfi_options(**SMALL, strict=True),
        GREEDY | {"input_ids": prompt},
    )
    torch.compile(model.forward, backend="sfi", options=options)  # which changes nothing unless it is put in place
    assert_close(model.generate(**settings).logits, uncompiled.generate(**settings).logits)
    _, report = check_generation(uncompiled, lambda: way(model, options)(**settings))
    assert (report.rewritten, report.steps) == (2, 12)
    graphs = unique_graphs()
    check_generation(uncompiled, lambda: sfi_compile.generate(model, **settings))
    assert unique_graphs() == graphs + 1, "the loop compiles its step, and nothing else"
    _, report = check_steps(uncompiled, model, "static", prompt, PROMPT - 3)
    assert (report.rewritten, report.steps) == (2, 3)


@pytest.mark.slow
def test_a_layer_that_is_offloaded_to_disk_counts_once(checkpoint, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    load, prompt = transformers.AutoModelForCausalLM.from_pretrained, random_tokens(1, PROMPT).cpu()
    model = load(checkpoint, device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path / "disk")
    _, report = check_generation(load(checkpoint), lambda: compile_sfi(model, **SMALL).generate(prompt, **GREEDY))
    assert (report.rewritten, report.steps) == (2, 12)
