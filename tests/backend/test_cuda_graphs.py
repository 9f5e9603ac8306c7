"""What only a GPU can show: no host synchronisation, and CUDA graphs that change nothing."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import transformers
from decoding import (
    FAMILIES,
    PAPER,
    PROMPT,
    SMALL,
    assert_close,
    assert_sampled,
    compile_sfi,
    decode,
    decode_dense,
    feed,
    left_padding,
    new_cache,
    random_tokens,
    sfi_options,
    tiny_model,
)
from generating import FULL, read_back, run_uncaptured
from naive.following import METHODS, check_generation, check_steps

import sfi_compile
from examples.own_selector import attention_and_key_norm
from sfi_compile.runtime.methods.second_stream import SecondStream

pytestmark = pytest.mark.gpu
PRESETS = {"default": {}, "paper": {"preset": "paper"}, "own": {"preset": "paper", "selector": attention_and_key_norm}}


@contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("cache", ["static", "dynamic"])
@pytest.mark.parametrize("method", PRESETS)
def test_a_decode_step_never_waits_for_the_gpu(method, cache):
    model, tokens = tiny_model(), random_tokens(2, PROMPT + 20)
    compiled = compile_sfi(model, compiler="auto", **(SMALL if method == "default" else PAPER) | PRESETS[method])
    decode(model, compiled, new_cache(model, cache), tokens, PROMPT)
    cache = new_cache(model, cache)
    feed(model, cache, tokens, 0, PROMPT)
    with sfi_compile.report() as report, no_synchronisation():
        for position in range(PROMPT, PROMPT + 20):
            feed(compiled, cache, tokens, position, position + 1)
    assert report.steps == 20 and report.kv_read_share < 0.9


@pytest.mark.parametrize("method", PRESETS)
def test_replay_equals_the_uncaptured_run(method, replays, monkeypatch):
    """More layers than scratch slots, and a context long enough for the Selector to lag behind."""
    model = tiny_model(dtype=torch.bfloat16, num_hidden_layers=5, max_position_embeddings=32768)
    tokens = random_tokens(3, 20040)
    compiled = compile_sfi(model, compiler="auto", selected=300, **PRESETS[method])

    def run():
        with sfi_compile.report() as report:
            logits = decode(model, compiled, new_cache(model, "static", 20096), tokens, 20000)
        return logits, (report.steps, report.slow_share, report.kv_read_share)

    replayed, replayed_counts = run()
    assert len(replays) == 39
    run_uncaptured(monkeypatch)
    # Joining after each layer also takes away any overlap that could hide a race.
    fork = SecondStream.fork

    @contextmanager
    def in_line(stream, slot):
        with fork(stream, slot):
            yield
        stream.join()

    monkeypatch.setattr(SecondStream, "fork", in_line)
    direct, direct_counts = run()
    assert len(replays) == 39
    assert torch.equal(replayed, direct)
    assert replayed_counts == direct_counts and direct_counts[2] < 0.9


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@METHODS
def test_a_callers_own_graph(compiler, options):
    model, tokens = tiny_model(), random_tokens(2, PROMPT + 20)
    compiled, cache = compile_sfi(model, compiler=compiler, **options), new_cache(model, "static")
    decode(model, compiled, cache, tokens[:, :13], 10)
    ids, graph = tokens[:, :1].clone(memory_format=torch.contiguous_format), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = compiled(ids, past_key_values=cache).logits

    def replay(fed, **_):
        ids.copy_(fed)
        graph.replay()
        return type("Output", (), {"logits": logits.clone()})

    for prompt in (tokens, tokens.flip(1)):
        cache.reset()
        with sfi_compile.report() as report:
            replayed = decode(model, replay, cache, prompt, PROMPT)
        expected, direct = check_steps(model, compiled, new_cache(model, "static"), prompt, options=options)
        assert_close(replayed, expected)
        assert (report.steps, report.slow_share, report.kv_read_share) == (20, direct.slow_share, direct.kv_read_share)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capturing_without_a_warm_up_is_an_error():
    model, tokens = tiny_model(), random_tokens(1, 20)
    compiled, cold = compile_sfi(model), new_cache(model, "static")
    decode(model, compiled, new_cache(model, "static"), tokens, 15)
    feed(model, cold, tokens, 0, 15)
    with pytest.raises(RuntimeError, match="as a warm-up"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        feed(compiled, cold, tokens, 15, 16)
    assert_close(feed(compiled, cold, tokens, 15, 16), decode_dense(model, tokens, 15)[:, 0])


def test_the_one_liner_replays_for_every_new_cache_and_frees_it(replays):
    model = tiny_model()
    compiled = torch.compile(model, backend="sfi", options=sfi_options(compiler="auto"))

    def generate(length):
        replays.clear()
        compiled.generate(random_tokens(2, length), max_new_tokens=12, do_sample=False)
        assert len(replays) >= 9
        gc.collect()
        return torch.cuda.memory_allocated()

    settled = [generate(length) for length in (300, 400, 500)][-1]
    assert max(generate(length) for length in range(600, 1400, 100)) <= settled


def test_a_worker_thread(replays):
    model, tokens = tiny_model(), random_tokens(1, PROMPT + 10)
    compiled = compile_sfi(model, **SMALL)
    run = torch.no_grad()(lambda: decode(model, compiled, new_cache(model, "static"), tokens, PROMPT))
    here = run()
    with ThreadPoolExecutor() as pool:
        assert torch.equal(pool.submit(run).result(), here)
    assert len(replays) == 18


def test_replays_see_a_replaced_weight():
    model, tokens = tiny_model(), random_tokens(1, 70)
    compiled, cache = compile_sfi(model), new_cache(model, "static")
    decode(model, compiled, cache, tokens[:, :65], 60)
    model.lm_head.weight.data = torch.randn_like(model.lm_head.weight) / 8
    logits = torch.stack([feed(compiled, cache, tokens, position, position + 1) for position in range(65, 70)], 1)
    assert_close(logits, decode_dense(model, tokens, 65))


@pytest.mark.parametrize(("family", "options"), [*((each, SMALL) for each in FAMILIES), ("llama", PAPER)])
def test_the_one_liner_on_inductor_and_cuda_graphs_follows_the_method(family, options, replays):
    model, prompt = tiny_model(family), random_tokens(2, PROMPT)
    compiled, mask = compile_sfi(model, compiler="auto", **options), left_padding(prompt, 0, 7)
    settings = FULL | {"attention_mask": mask, "max_new_tokens": 17, "do_sample": False}
    check_generation(model, lambda: compiled.generate(prompt, **settings), mask, options, replayed=True)
    assert len(replays) == 15


@pytest.mark.parametrize("by_item", [False, True])
def test_a_step_that_cannot_be_captured_runs_uncaptured_with_a_warning(by_item):
    model, tokens = tiny_model(), random_tokens(1, PROMPT + 10)
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, hidden: read_back(hidden, by_item))
    with pytest.warns(sfi_compile.SFIWarning, match="without CUDA graphs"):
        check_steps(model, compile_sfi(model, **SMALL), "static", tokens, replayed=True)
    assert torch.rand(4, device="cuda").isfinite().all()


@pytest.mark.parametrize("way_in", ["in place", "forward", "compile config"])
def test_the_other_ways_in_replay_with_a_static_cache(way_in, replays):
    model, prompt, keywords = tiny_model(), random_tokens(1, PROMPT), {}
    options = sfi_options(compiler="auto", **SMALL)
    if way_in == "in place":
        model.compile(backend="sfi", options=options)
    elif way_in == "forward":
        model.forward = torch.compile(model.forward, backend="sfi", options=options)
    else:
        keywords["compile_config"] = transformers.CompileConfig(backend="sfi", mode=None, options=options)
    with sfi_compile.report() as report:
        model.generate(prompt, max_new_tokens=13, do_sample=False, cache_implementation="static", **keywords)
    assert (report.steps, len(replays)) == (12, 11)
    assert_sampled(report)


def test_a_padded_batch_replays_if_its_mask_has_the_caches_length(replays):
    model, tokens = tiny_model(), random_tokens(2, PROMPT + 10)
    compiled, mask = compile_sfi(model, **SMALL), left_padding(tokens, 0, 9)

    def step(ids, attention_mask, **keywords):
        return compiled(ids, attention_mask=mask, **keywords)

    replayed = decode(model, step, new_cache(model, "static", PROMPT + 10), tokens, PROMPT, mask)
    assert len(replays) == 9
    assert_close(replayed, check_steps(model, step, new_cache(model, "static", PROMPT + 10), tokens, mask=mask)[0])
