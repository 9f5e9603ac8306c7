"""`sfi_compile.generate` against `model.generate` and against the method."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import transformers
from decoding import (
    LAYERS,
    PAPER,
    PROMPT,
    SMALL,
    WHOLE,
    assert_close,
    assert_sampled,
    compile_sfi,
    decode_dense,
    decode_sfi,
    left_padding,
    random_tokens,
    sfi_options,
    tiny_model,
)
from generating import FULL, Recorder, assert_as_transformers, generate
from naive.following import check_generation, slow

import sfi_compile
from sfi_compile.decode.engine import forward
from sfi_compile.decode.kv_cache import page_table
from sfi_compile.decode.prefill import feed


@pytest.mark.parametrize("family", ["llama", "gpt2", slow("qwen3"), slow("qwen3_moe")])
def test_greedy_equals_transformers_while_all_fits_and_then_follows_the_method(family, monkeypatch, changed_objects):
    monkeypatch.setattr(feed, "CHUNK", 16)
    model, prompt = tiny_model(family), random_tokens(4, 49)
    mask = left_padding(prompt, 0, 44, 48, 9)
    mask[3, 20:24] = 0
    with sfi_compile.report() as report:
        assert_as_transformers(model, prompt, mask)
    assert (report.rewritten, report.steps, report.bytes_read_share) == (LAYERS, 9, 1)
    assert changed_objects == [[]], "or a GPU could not replay the step"

    prompt = random_tokens(4, PROMPT)
    mask = left_padding(prompt, 0, PROMPT - 5, PROMPT - 1, 9)
    for options in (SMALL, PAPER):
        check_generation(model, partial(generate, model, prompt, mask, 20, options), mask, options)


@pytest.mark.parametrize(("options", "length"), [(SMALL, WHOLE - 6), (PAPER, 9)], ids=["default", "paper"])
def test_a_short_prompt_grows_past_the_budget(options, length):
    model, prompt = tiny_model(), random_tokens(2, length)
    mask = left_padding(prompt, 4, 0)
    check_generation(model, lambda: generate(model, prompt, mask, 35, options), mask, options)


@pytest.mark.parametrize(
    "options", [{}, slow({"dense_layers": [0]}), {"preset": "paper", "trigger": "interval"}], ids=str
)
def test_rows_end_at_different_times_and_stream_as_in_transformers(options):
    model, prompt = tiny_model(), random_tokens(3, 30)
    mask = left_padding(prompt, 0, 11, 4)
    free = generate(model, prompt, mask, 40, options).sequences[:, 30:]
    ends = {"eos_token_id": [int(free[0, 0]), int(free[1, 6]), int(free[2, 13])], "pad_token_id": 95}
    with sfi_compile.report() as report:
        output = assert_as_transformers(model, prompt, mask, 40, options, **ends)
    new = output.sequences[:, 30:]
    assert 1 < new.shape[1] <= 14 and (new[0, 1:] == 95).all()
    assert report.steps == new.shape[1] - 1
    assert "preset" not in options or report.slow_share < 0.5, "rows that have ended count for nothing"
    assert_as_transformers(model, prompt, mask, 40, options, min_new_tokens=8, **ends)

    ours, theirs = Recorder(), Recorder()
    generate(model, prompt, mask, 40, options, streamer=ours, **ends)
    model.generate(prompt, attention_mask=mask, max_new_tokens=40, streamer=theirs, **ends)
    assert ours.calls == theirs.calls


@pytest.mark.parametrize("sliding", [0, 1])
@pytest.mark.slow
def test_a_sliding_layer_has_a_mask_of_its_own(sliding):
    types = ["full_attention"] * 2
    types[sliding] = "sliding_attention"
    model = tiny_model("qwen3", layer_types=types, use_sliding_window=True, sliding_window=16)
    prompt = random_tokens(2, 14)
    with sfi_compile.report() as report:
        assert_as_transformers(model, prompt, left_padding(prompt, 0, 9), 40)
    assert report.rewritten == 1 and list(report.skipped) == [f"model.layers.{sliding}.self_attn"]

    with sfi_compile.report() as report:
        output = generate(model, prompt, None, 40, PAPER)
    expected, _ = decode_sfi(model, "static", output.sequences[:, :-1], 14, **PAPER)
    assert_close(torch.stack(output.logits[1:], 1), expected)
    assert report.kv_read_share < 0.9


def test_the_generation_config_is_honoured_and_keywords_override_it():
    model, prompt = tiny_model(), random_tokens(2, 30).clamp(min=1)
    prompt[1, :5] = 0  # padding that only its id gives away
    plain = assert_as_transformers(model, prompt, pad_token_id=0).sequences
    model.generation_config.update(repetition_penalty=1.8, pad_token_id=0, max_length=37)
    penalised = assert_as_transformers(model, prompt).sequences
    assert not torch.equal(penalised, plain)

    def run(**keywords):
        return sfi_compile.generate(model, prompt, options=sfi_options(), **keywords)

    assert torch.equal(run(), penalised[:, :37])
    given = transformers.GenerationConfig(max_new_tokens=3, repetition_penalty=1.0)
    assert torch.equal(run(generation_config=given), plain[:, :33])
    longer_than_max_length = {"generation_config": given, "max_length": 31, "repetition_penalty": 1.8}
    assert torch.equal(run(**longer_than_max_length), penalised[:, :33])
    assert model.generate(prompt, **longer_than_max_length).shape == (2, 33)
    assert torch.equal(run(max_length=31), penalised[:, :31])
    assert torch.equal(run(repetition_penalty=None, num_beams=1, use_cache=True), plain[:, :37])


def test_a_seed_or_torchs_own_repeats_a_sample():
    model, prompt = tiny_model(), random_tokens(2, 20)

    def sample(**seed):
        return generate(model, prompt, new=20, do_sample=True, top_p=0.9, **seed).sequences

    assert torch.equal(sample(seed=1), sample(seed=1)) and not torch.equal(sample(seed=1), sample(seed=2))
    torch.manual_seed(5)
    first, second = sample(), sample()
    torch.manual_seed(5)
    assert torch.equal(sample(), first) and not torch.equal(first, second)


def test_a_conversation_continues_on_its_cache(fed_in_prefill, monkeypatch):
    monkeypatch.setattr(page_table, "_LEAST_BUCKET", 128)
    model, prompt = tiny_model(), random_tokens(2, 30).clamp(max=94)
    prompt[1, :9] = 95
    end = int(generate(model, prompt, pad_token_id=95).sequences[1, 33])
    first = assert_as_transformers(model, prompt, eos_token_id=[end], pad_token_id=95)
    assert first.sequences[1, -1] == 95 and first.sequences[0, -1] != 95

    fed_in_prefill.clear()
    longer = torch.cat([first.sequences, random_tokens(2, 25).clamp(max=94)], 1)
    with torch.inference_mode():
        assert_as_transformers(model, longer, (longer != 95).long(), cache=first.cache)
    assert fed_in_prefill == [(1, 26), (1, 26)]

    fed_in_prefill.clear()
    longer[:, 50] = (longer[:, 50] + 1) % 95
    output = generate(model, longer, (longer != 95).long(), 3, past_key_values=first.past_key_values)
    assert_close(output.logits[2], generate(model, longer, (longer != 95).long(), 3).logits[2])
    assert fed_in_prefill[0] == (1, longer.shape[1] - 50), "an edited turn is fed again from the edit"

    with pytest.warns(sfi_compile.SFIWarning, match="does not start as the cache's conversation"):
        assert_as_transformers(model, random_tokens(2, 6), cache=first.cache)
    with pytest.raises(ValueError, match="belongs to another model"):
        generate(tiny_model(), prompt, cache=first.cache)


def test_an_interrupted_call_ends_its_streamer_and_leaves_its_cache_usable():
    model, prompt = tiny_model(), random_tokens(1, PROMPT)
    first, streamer = generate(model, prompt), Recorder(fail_at=5)
    with pytest.raises(KeyboardInterrupt):
        generate(model, prompt[:, :-5], new=30, options=SMALL, cache=first.cache, streamer=streamer)
    assert streamer.calls[-1] == "end"
    assert_as_transformers(model, first.sequences, cache=first.cache)


def test_other_lengths_options_settings_and_models_compile_nothing(monkeypatch):
    compiles, lower = [], forward.lower_own_step
    monkeypatch.setattr(
        forward, "lower_own_step", lambda *args, **kwargs: (compiles.append(1), lower(*args, **kwargs))[1]
    )
    model = tiny_model()
    generate(model, random_tokens(2, 30))
    for length in (1, 31, 700, 1500):
        generate(model, random_tokens(2, length), new=3, options={"selected": length}, do_sample=length > 1)
    generate(model, random_tokens(2, 30), new=3, options={"dense_layers": [0]})
    other = tiny_model()
    with torch.inference_mode():
        generate(other, random_tokens(2, 5), new=3)
    assert len(compiles) == 1


@pytest.mark.parametrize("own_loop", [True, False])
@torch._dynamo.config.patch(run_gc_after_compile=False)
def test_a_cache_goes_with_its_last_reference_even_after_compiling(own_loop):
    """At full size, compiling takes so long that its garbage waits for a full collection."""
    model, prompt = tiny_model(), random_tokens(2, 30)
    gc.disable()
    try:
        if own_loop:
            keys = generate(model, prompt).cache.pools[0]
        else:
            output = compile_sfi(model).generate(prompt, max_new_tokens=5, cache_implementation="static", **FULL)
            keys = output.past_key_values.layers[0].keys
            del output
        storage = weakref.ref(keys.untyped_storage())
        del keys
        assert storage() is None
    finally:
        gc.enable()


def test_prefill_shows_the_model_no_mask_and_no_more_than_a_chunk(fed_in_prefill, monkeypatch):
    monkeypatch.setattr(feed, "CHUNK", 32)
    model, prompt, masks = tiny_model(), random_tokens(4, 97), []
    model.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    mask = left_padding(prompt, 0, 90, 87, 60)
    logits = generate(model, prompt, mask, new=1).logits[0]
    assert fed_in_prefill == [(1, 32), (1, 32), (1, 32), (1, 1), (2, 10), (1, 32), (1, 5)] and masks == [None] * 7
    assert_close(logits, decode_dense(model, prompt, 96, mask)[:, 0])


@pytest.mark.parametrize("way", ["wrapped", slow("in place"), slow("forward")])
def test_a_model_that_is_already_compiled_keeps_its_options(way):
    model, prompt, options = tiny_model(), random_tokens(1, PROMPT), sfi_options(**SMALL)
    expected = generate(model, prompt, options=SMALL)
    if way == "wrapped":
        model = torch.compile(model, backend="sfi", options=options)
    elif way == "in place":
        model.compile(backend="sfi", options=options)
    else:
        model.forward = torch.compile(model.forward, backend="sfi", options=options)
    with sfi_compile.report() as report:
        output = sfi_compile.generate(model, prompt, max_new_tokens=10, **FULL)
    assert_close(torch.stack(output.logits), torch.stack(expected.logits))
    assert_sampled(report)


def test_two_threads_each_get_what_they_would_alone():
    model, prompts = tiny_model(), [random_tokens(1, PROMPT), random_tokens(1, PROMPT + 15)]

    def run(prompt):
        return torch.stack(generate(model, prompt, new=30, options=SMALL, do_sample=True, seed=3).logits)

    alone = list(map(run, prompts))
    with ThreadPoolExecutor(2) as pool:
        assert all(map(torch.equal, pool.map(run, prompts), alone))


def test_a_table_of_positions_bounds_the_length():
    model, prompt = tiny_model("gpt2", max_position_embeddings=40), random_tokens(1, 36)
    assert sfi_compile.generate(model, prompt, options=sfi_options()).shape == (1, 41)
    with pytest.raises(ValueError, match="leave room for 5 new ones, not 6"):
        generate(model, prompt, new=6)
    with pytest.raises(ValueError, match="allows at most 40"):
        generate(model, random_tokens(1, 41))


@pytest.mark.parametrize("exact", [False, slow(True)])
def test_passing_the_last_position_of_a_rotary_model_warns(exact):
    model, prompt = tiny_model(max_position_embeddings=40), random_tokens(1, 36)
    assert sfi_compile.generate(model, prompt, options=sfi_options(), exact=exact).shape == (1, 41)
    assert_as_transformers(model, prompt, new=5, exact=exact)
    with pytest.warns(sfi_compile.SFIWarning, match="passed the 40 positions that the model is made for"):
        assert_as_transformers(model, prompt, new=6, exact=exact)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_beams": 2}, "does not support the argument 'num_beams'"),
        ({"stopping_criteria": print}, "stopping_criteria must be a list of callables"),
        ({"logits_processor": [3]}, "logits_processor must be a list of callables"),
        ({"prefix_allowed_tokens_fn": 3}, "prefix_allowed_tokens_fn must be a function"),
        ({"stop_strings": "a"}, "stop_strings needs the model's tokenizer"),
        ({"stop_strings": ["a", ""]}, "none empty"),
        ({"bad_words_ids": [3]}, "bad_words_ids"),
        ({"max_time": -1}, "max_time must be a number of at least 0"),
        ({"cancel": True}, "cancel must be a threading.Event"),
        ({"progress": "on"}, "progress must be True or False"),
        ({"prefill_chunk_size": 0}, "prefill_chunk_size must be an integer of at least 1"),
        ({"num_return_sequences": 2}, "needs do_sample=True"),
        ({"num_return_sequences": 10**12, "do_sample": True}, "would take"),
        ({"max_new_tokens": [3, 4]}, "max_new_tokens has 2 values, but there are 1 sequences"),
        ({"do_sample": True, "seed": [-1]}, "seed must be an integer of at least 0"),
        ({"pixel_values": torch.ones(1)}, "does not support the argument 'pixel_values'"),
        ({"inputs_embeds": torch.ones(1, 2, 64)}, r"input_ids is \[1, 3\], but inputs_embeds is"),
        ({"input_ids": None, "inputs_embeds": torch.ones(1, 2, 63)}, r"must be floats \[rows, tokens, 64\]"),
        ({"input_ids": None, "inputs_embeds": torch.ones(1, 2, 64).half()}, "but the model is torch.float32"),
        ({"input_ids": None}, "needs input_ids"),
        ({"selected": 64}, "'selected' belongs in options"),
        ({"preset": "fast"}, "'preset' belongs in options"),
        ({"options": {"exact": True}}, "'exact' is not an option. Pass it to sfi_compile.generate as a keyword"),
        ({"options": {"temperature": 0.5}}, "'temperature' is not an option"),
        ({"options": {"preset": "paper", "selector": lambda: 0}}, "selector must take one argument"),
        ({"use_cache": False}, "does not support the argument 'use_cache'"),
        ({"temprature": 0.5}, "Did you mean 'temperature'"),
        ({"generation_config": transformers.GenerationConfig(num_beams=3)}, "num_beams=3"),
        ({"do_sample": True, "temperature": 0}, "temperature must be above 0"),
        ({"do_sample": True, "top_p": 1.5}, "top_p must be a number from 0 to 1"),
        ({"max_new_tokens": -1}, "max_new_tokens must be an integer of at least 0"),
        ({"max_length": 2}, "the prompt has 3 tokens"),
        ({"options": {"selectd": 3}}, "Did you mean 'selected'"),
        ({"options": {"dense_layers": [7]}}, "the last attention layer is 1"),
        ({"input_ids": [[1, 2]]}, "must be a tensor of integers, not a list"),
        ({"input_ids": torch.tensor([1, 2])}, r"must be \[rows, tokens\]"),
        ({"input_ids": torch.tensor([[1, 96]])}, "holds 96, but the model's ids are 0 to 95"),
        ({"attention_mask": torch.ones(1, 4)}, "must have the shape of input_ids"),
        ({"attention_mask": torch.zeros(1, 3)}, "Row 0 of input_ids is all padding"),
        ({"cache": transformers.DynamicCache()}, "not a DynamicCache"),
        ({"streamer": print}, "must have put and end"),
        ({"model": torch.nn.Linear(1, 1)}, "must be a transformers language model"),
    ],
)
def test_bad_arguments_are_refused_by_name_and_end_the_streamer(arguments, message):
    usual = {"model": tiny_model(), "input_ids": torch.tensor([[1, 2, 3]]), "streamer": Recorder()}
    with pytest.raises(ValueError, match=message):
        sfi_compile.generate(**usual | arguments)
    assert "streamer" in arguments or usual["streamer"].calls[-1:] == ["end"]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_hook_that_changes_the_mask_is_refused(attention):
    model, prompt = tiny_model(attn_implementation=attention), random_tokens(1, 20)
    generate(model, prompt, new=1)

    def hide_the_first(module, args, keywords):
        given, width = keywords["attention_mask"], keywords["hidden_states"].shape[1]
        mask = (
            prompt.new_full((1, 1, width, width), -1e9, dtype=torch.float32).triu(1) if given is None else given.clone()
        )
        mask[..., -1, 0] = -1e9
        return args, keywords | {"attention_mask": mask}

    model.model.layers[1].self_attn.register_forward_pre_hook(hide_the_first, with_kwargs=True)
    with pytest.raises(ValueError, match="mask is not the one"):
        generate(model, prompt, new=1)


def test_a_graph_break_is_refused_rather_than_run_in_pieces():
    model = tiny_model()
    model.model.layers[1].register_forward_hook(lambda *_: torch._dynamo.graph_break())
    with pytest.raises(ValueError, match="does not compile to one graph"):
        generate(model, random_tokens(1, 20))
