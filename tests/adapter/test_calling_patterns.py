"""The ways in which users call a compiled model. Those about a cache's life are in test_state.py."""

import contextlib
import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from decoding import (
    LAYERS,
    PAPER,
    PROMPT,
    SMALL,
    STEADY,
    WHOLE,
    assert_close,
    assert_differs,
    assert_sampled,
    character_tokenizer,
    compile_sfi,
    decode,
    decode_dense,
    decode_naive,
    decode_with,
    feed,
    left_padding,
    new_cache,
    random_tokens,
    sfi_options,
    tiny_model,
    unique_graphs,
)
from generating import run_uncaptured
from kernel_rig import DEVICE
from naive.following import check_generation, check_steps, slow, watched

import sfi_compile
from sfi_compile import SFIWarning
from sfi_compile.adapter.cache_state import CacheState
from sfi_compile.runtime import ops

BUDGET = PAPER["sink"] + PAPER["selected"] + PAPER["recent"]
LOGITS = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


@pytest.mark.parametrize("cache", ["static", slow("dynamic")])
def test_lengths_from_one_token_to_just_past_where_a_scan_pays(cache):
    model = tiny_model()
    compiled = compile_sfi(model, **SMALL)
    for prompt_length in (1, WHOLE - 3):
        tokens = random_tokens(1, prompt_length + 6)
        with watched() as run:
            logits = decode(model, compiled, new_cache(model, cache), tokens, prompt_length)
        assert_close(logits[:, :3], decode_dense(model, tokens, prompt_length)[:, :3])
        assert_close(logits, decode_with(run.reading(), model, tokens, prompt_length))
    assert_differs(logits[:, 3], decode_dense(model, tokens, prompt_length)[:, 3])


@pytest.mark.parametrize("cache", ["static", slow("dynamic")])
def test_lengths_from_one_token_to_just_past_the_papers_budget(cache):
    model = tiny_model()
    compiled = compile_sfi(model, **STEADY)
    for prompt_length in (1, BUDGET - 2, BUDGET - 1, BUDGET, BUDGET + 1):
        tokens = random_tokens(1, BUDGET + 4)
        logits = decode(model, compiled, new_cache(model, cache), tokens, prompt_length)
        # The first step is slow, and a selection that left nothing out stays whole.
        exact = None if prompt_length < BUDGET else 1
        assert_close(logits[:, :exact], decode_dense(model, tokens, prompt_length)[:, :exact])
        assert_close(logits, decode_naive(model, tokens, prompt_length, **STEADY)[0])


@pytest.mark.parametrize(("attention", "cache"), [("sdpa", "dynamic"), ("eager", "static")])
@pytest.mark.slow
def test_rows_of_5_and_300_tokens_and_a_padded_second_turn_are_as_if_alone(attention, cache):
    model, tokens = tiny_model(attn_implementation=attention), random_tokens(2, 330)
    mask = left_padding(tokens, 295, 0)
    mask[1, 304:320] = 0

    def two_turns(tokens, mask, first, second):
        kv = new_cache(model, cache, 340)
        logits = [decode(model, compiled, kv, tokens[:, : first + 4], first, mask)]
        feed(model, kv, tokens, first + 4, second, mask)
        logits += [feed(compiled, kv, tokens, step, step + 1, mask)[:, None] for step in range(second, second + 6)]
        return torch.cat(logits, 1)

    compiled = compile_sfi(model, **STEADY)
    together = two_turns(tokens, mask, 300, 324)
    for row, (first, second) in enumerate([(5, 29), (300, 308)]):
        own = tokens[row, mask[row] == 1][None]
        assert_close(together[row], two_turns(own, torch.ones_like(own), first, second)[0])


@pytest.mark.parametrize(("cache", "options"), [("static", SMALL), ("dynamic", PAPER)], ids=["static", "dynamic"])
@pytest.mark.slow
def test_two_models_of_one_class_in_two_threads_at_once(cache, options):
    models, tokens = [tiny_model(), tiny_model()], [random_tokens(1, PROMPT + 20) for _ in range(2)]
    compiled, barrier = [compile_sfi(model, **options) for model in models], threading.Barrier(2)

    @torch.no_grad()
    def converse(model, ids):
        def step(*args, **keywords):
            barrier.wait(timeout=120)
            return compiled[model](*args, **keywords)

        return decode(models[model], step, new_cache(models[model], cache), tokens[ids], PROMPT)

    def alone(model, ids):
        kv = new_cache(models[model], cache)
        return check_steps(models[model], compiled[model], kv, tokens[ids], options=options)[0]

    with ThreadPoolExecutor(2) as pool:
        for chosen in ((0, 1), (0, 0)):
            together = list(pool.map(converse, chosen, (0, 1)))
            assert_close(together, list(map(alone, chosen, (0, 1))))


def test_a_streamer_thread():
    model, prompt, tokenizer = tiny_model(), random_tokens(1, PROMPT), character_tokenizer()
    compiled, streamer = compile_sfi(model, **SMALL), transformers.TextIteratorStreamer(tokenizer, True, 120)
    with ThreadPoolExecutor(1) as pool, watched() as run:
        future = pool.submit(compiled.generate, prompt, streamer=streamer, **LOGITS)
        text, output = "".join(streamer), future.result()
    assert text == tokenizer.decode(output.sequences[0, PROMPT:]) and run.report.steps == 7
    run.assert_follows(torch.stack(output.logits[1:], 1), model, output.sequences[:, :-1])


@pytest.mark.parametrize(("cache", "options"), [("static", SMALL), slow(None, SMALL), slow("static", PAPER)])
def test_beam_search_is_dense_with_a_warning_even_under_a_small_budget(cache, options):
    model, prompt = tiny_model(), random_tokens(2, PROMPT)
    keywords = {**LOGITS, "num_beams": 3, "cache_implementation": cache, "disable_compile": True}
    with pytest.warns(SFIWarning, match="as in beam search"):
        output = compile_sfi(model, **options).generate(prompt, **keywords)
    assert_close(output.logits, model.generate(prompt, **keywords).logits)


@pytest.mark.parametrize("options", [SMALL, slow(STEADY)], ids=["default", "paper"])
def test_rows_reordered_in_place_never_read_anothers_content(options):
    model, tokens = tiny_model(), random_tokens(2, PROMPT + 24)
    tokens[1, PROMPT - 4 :] = tokens[0, PROMPT - 4 :]
    compiled, cache = compile_sfi(model, **options), new_cache(model, "static")
    check_steps(model, compiled, cache, tokens[:, : PROMPT + 4], options=options)
    with pytest.warns(SFIWarning, match="do not grow by one a step"):
        for position in range(PROMPT + 4, PROMPT + 24):
            for layer in cache.layers:
                layer.keys.copy_(layer.keys.flip(0))
                layer.values.copy_(layer.values.flip(0))
            dense = feed(model, copy.deepcopy(cache), tokens, position, position + 1)
            assert_close(feed(compiled, cache, tokens, position, position + 1), dense)


@pytest.mark.parametrize("way_in", ["one-liner", slow("in place")])
def test_assisted_decoding_is_dense_with_a_warning(way_in):
    model, assistant, prompt = tiny_model(), tiny_model(num_hidden_layers=1), random_tokens(1, 30)
    keywords = {**LOGITS, "max_new_tokens": 3, "assistant_model": assistant}
    expected = model.generate(prompt, **keywords)
    if way_in == "in place":
        model.compile(backend="sfi", options=sfi_options())
    with pytest.warns(SFIWarning, match="Assisted decoding"):
        output = (model if way_in == "in place" else compile_sfi(model)).generate(prompt, **keywords)
    assert_close(output.logits, expected.logits)


@pytest.mark.slow
def test_several_sequences_of_one_prompt_and_embeddings_as_the_prompt():
    model, prompt = tiny_model(), random_tokens(1, PROMPT)
    compiled, keywords = compile_sfi(model, **SMALL), {**LOGITS, "do_sample": True, "top_k": 0}
    output, _ = check_generation(model, lambda: compiled.generate(prompt, num_return_sequences=3, **keywords))
    assert len(output.sequences.unique(dim=0)) == 3

    with watched() as run:
        output = compiled.generate(inputs_embeds=model.get_input_embeddings()(prompt), **LOGITS)
    run.assert_follows(torch.stack(output.logits[1:], 1), model, torch.cat([prompt, output.sequences[:, :-1]], 1))
    assert run.report.steps == 7


@pytest.mark.slow
def test_a_lora_adapter_on_off_and_on():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "k_proj", "v_proj"], init_lora_weights=False
    )
    model, prompt = peft.get_peft_model(tiny_model(), config).eval(), random_tokens(1, PROMPT)
    compiled, seen = compile_sfi(model, **SMALL), []
    for context in (contextlib.nullcontext, model.disable_adapter, contextlib.nullcontext):
        with context():
            output, report = check_generation(model, lambda: compiled.generate(input_ids=prompt, **LOGITS))
        seen.append(torch.stack(output.logits[1:], 1))
        assert (report.rewritten, report.steps) == (LAYERS, 7)
    assert_differs(seen[0], seen[1])


def test_an_adapter_that_adds_to_the_prompt_keeps_its_effect():
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model, prompt = peft.get_peft_model(tiny_model(), config).eval(), random_tokens(1, 20)
    keywords = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt), "cache_implementation": "dynamic"}
    with sfi_compile.report() as report:
        output = compile_sfi(model).generate(**keywords, **LOGITS)
    assert_close(output.logits, model.generate(**keywords, **LOGITS).logits)
    assert report.steps == 7


def test_torchao_weight_only_quantisation():
    quantization = pytest.importorskip("torchao.quantization")
    model, tokens = tiny_model(), random_tokens(1, PROMPT + 8)
    before = decode_dense(model, tokens, PROMPT)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    assert_differs(decode_dense(model, tokens, PROMPT), before)
    check_steps(model, compile_sfi(model, **SMALL), "static", tokens)


@pytest.mark.parametrize(("attention", "options"), [("sdpa", SMALL), slow("eager", SMALL), slow("sdpa", PAPER)])
def test_nan_in_unwritten_slots_and_a_fully_masked_row_reach_nobody(attention, options):
    model, tokens = tiny_model(attn_implementation=attention), random_tokens(2, PROMPT + 10)
    compiled, cache, unpadded = compile_sfi(model, **options), new_cache(model, "static"), left_padding(tokens, 0, 0)
    expected, _ = check_steps(model, compiled, new_cache(model, "static"), tokens, PROMPT, unpadded, options)
    feed(model, cache, tokens, 0, PROMPT, unpadded)
    for layer in cache.layers:
        layer.keys[:, :, PROMPT:] = layer.values[:, :, PROMPT:] = torch.nan
    for step in range(10):
        mask = left_padding(tokens, 0, PROMPT + 10 if step == 3 else 0)
        logits = feed(compiled, cache, tokens, PROMPT + step, PROMPT + step + 1, mask)
        assert logits.isfinite().all()
        assert_close(logits[0], expected[0, step])


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"preset": "paper", "trigger": "interval"}], ids=["default", "paper"])
def test_the_last_row_of_a_cache_of_more_than_two_to_the_31_elements(options):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128, "num_hidden_layers": 1}
    model, tokens, length = tiny_model(dtype=torch.float16, **sizes), random_tokens(9, 4), 2**18
    compiled = compile_sfi(model, compiler="auto", **options)
    caches = [new_cache(model, "static", length) for _ in "ab"]
    for cache, rows in zip(caches, (tokens, tokens[-1:]), strict=True):
        feed(model, cache, rows, 0, 1)
        cache.layers[0].cumulative_length.fill_(length - 8)
    for name in ("keys", "values"):
        getattr(caches[1].layers[0], name).copy_(getattr(caches[0].layers[0], name).normal_()[-1:])
    assert caches[0].layers[0].keys.numel() > 2**31
    dense = feed(model, copy.deepcopy(caches[1]), tokens[-1:], 1, 2)
    with sfi_compile.report() as report:
        for step in range(1, 4):
            last = feed(compiled, caches[0], tokens, step, step + 1)[-1:]
            alone = feed(compiled, caches[1], tokens[-1:], step, step + 1)
            torch.testing.assert_close(last, dense if step == 1 else alone, rtol=0, atol=0.1)
    assert report.kv_read_share < 0.5


def bytes_in_tensors():
    if DEVICE.type == "cuda":
        return torch.cuda.memory_allocated()
    return sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor)


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.slow
def test_200_calls_level_off(cache, replays):
    model, graphs_before = tiny_model(num_hidden_layers=1), unique_graphs()
    compiled = compile_sfi(model, **SMALL, compiler="auto" if cache else "eager")
    sizes, marks = torch.stack([torch.randint(1, 5, (200,)), torch.randint(2, 300, (200,))], 1).tolist(), []
    sizes[99] = sizes[199] = 2, PROMPT
    for call, (rows, length) in enumerate(sizes):
        replays.clear()
        prompt = random_tokens(rows, length)
        keywords = {"cache_implementation": cache or "dynamic", "attention_mask": left_padding(prompt, *[0] * rows)}
        with sfi_compile.report() as report:
            compiled.generate(prompt, max_new_tokens=4, do_sample=False, **keywords)
        assert report.steps == 3
        if call in (99, 199):
            gc.collect()
            marks.append((unique_graphs() - graphs_before, len(ops._by_number), bytes_in_tensors()))
    (graphs, states, memory), last = marks
    assert 0 < last[0] == graphs < 10 and last[1] <= states
    assert memory > 0 and last[2] - memory < 100 * 1024, "the smallest cache takes 2 KiB"
    assert_sampled(report)
    assert len(replays) == (2 if cache and DEVICE.type == "cuda" else 0)


@pytest.mark.parametrize("trained", ["model.layers.0", slow("lm_head")])
def test_with_gradients_all_is_dense_and_they_are_right(trained):
    model, tokens = tiny_model().requires_grad_(False), random_tokens(1, PROMPT + 3)
    weights = list(model.get_submodule(trained).requires_grad_().parameters())

    def gradients(step_model):
        logits = decode(model, step_model, new_cache(model, "dynamic"), tokens, PROMPT)
        return torch.autograd.grad(logits.sum(), weights)

    with torch.enable_grad(), pytest.warns(SFIWarning, match="gradients are enabled"):
        assert_close(gradients(compile_sfi(model, **SMALL)), gradients(model))


def test_training_mode_is_dense_until_eval():
    model, tokens = tiny_model().train(), random_tokens(1, PROMPT + 6)
    compiled = compile_sfi(model, **SMALL)
    with pytest.warns(SFIWarning, match="training mode"):
        logits = decode(model, compiled, new_cache(model, "static"), tokens, PROMPT)
    assert_close(logits, decode_dense(model, tokens, PROMPT))
    check_steps(model.eval(), compiled, "static", tokens)


@pytest.mark.parametrize(
    ("error", "cache", "options"),
    [(KeyboardInterrupt, "static", SMALL), slow(ValueError, "dynamic", SMALL), slow(ValueError, "dynamic", PAPER)],
)
def test_the_call_after_an_interrupted_step_is_right(error, cache, options, monkeypatch):
    run_uncaptured(monkeypatch)  # a replay runs no Python that could fail
    model, tokens = tiny_model(), random_tokens(1, PROMPT + 10)
    compiled, kv = compile_sfi(model, **options), new_cache(model, cache)
    decode(model, compiled, kv, tokens[:, : PROMPT + 2], PROMPT)
    before, attend, failing = copy.deepcopy(kv), CacheState.attend, (PROMPT + 2, PROMPT + 3)

    def fail_in_the_second_layer(self, layer, *others):
        if layer == 1:
            raise error
        return attend(self, layer, *others)

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(CacheState, "attend", fail_in_the_second_layer)
        feed(compiled, kv, tokens, *failing)
    if cache == "dynamic":  # a static one has counted the position already, as it would without SFI
        assert_close(feed(compiled, kv, tokens, *failing), feed(model, before, tokens, *failing))
    kv.reset() if cache == "static" else (kv := new_cache(model, cache))
    check_steps(model, compiled, kv, tokens, options=options)
