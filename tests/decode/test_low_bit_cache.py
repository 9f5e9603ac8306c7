"""`cache_dtype="k6v6"` and `"k8v6"` in `sfi_compile.generate`."""

import copy
import random
from dataclasses import replace

import pytest
import torch
from coding import error_of, plant_outliers
from decoding import PAPER, assert_close, left_padding, random_tokens, tiny_model
from generating import assert_as_transformers, forced_logits, generate
from kernel_rig import DEVICE
from safetensors import safe_open

import sfi_compile
from sfi_compile.decode.kv_cache import balances
from sfi_compile.decode.kv_cache.cache import Cache
from sfi_compile.kernels import low_bit
from sfi_compile.kernels.low_bit.addressing_reference import decoded

K6 = {"cache_dtype": "k6v6"}
SAMPLING = {"selected": 150, "recent": 128}


def model_of(family="llama", **overrides):
    return tiny_model(family, **{"head_dim": 128, "initializer_range": 0.06} | overrides)


def error_from_dense(output, model, mask):
    return error_of(torch.stack(output.logits, 1), forced_logits(model, output.sequences, mask))


def assert_edges_are_of_its_rows(cache):
    """Each row's sink and newest positions are what its codes say, but for their rounding."""
    for number, row in enumerate(cache.rows):
        view = replace(cache.views()[0], pages=cache.pages_of())
        newest = range(max(row.length - low_bit.NEWEST, low_bit.SINK), row.length)
        positions = [*range(min(row.length, low_bit.SINK)), *newest]
        places = [*positions[: low_bit.SINK], *(low_bit.SINK + each % low_bit.NEWEST for each in newest)]
        values = decoded(view, number, torch.tensor(positions, device=DEVICE))[1]
        assert (
            not row.is_live
            or (view.values[number, :, places] - values).norm(dim=2).max() < 0.05 * values.norm(dim=2).max()
        )


def test_it_is_near_dense_in_200_or_232_bytes_and_exact_while_all_positions_are_edges():
    model, prompt = model_of(), random_tokens(2, 300)
    mask, errors = left_padding(prompt, 0, 20), []
    for cache_dtype, size in (("k6v6", 202), ("k8v6", 234)):  # in float32, a centre's share has 2 more
        output = generate(model, prompt, mask, 20, cache_dtype=cache_dtype)
        errors.append(error_from_dense(output, model, mask))
        assert output.cache.dtype == cache_dtype and output.cache.nbytes == 2 * 2 * 2 * (512 * size + 20 * 1024)
        assert_close(output.logits[0], forced_logits(model, output.sequences, mask)[:, 0])  # one pass reads no codes
    assert 1e-3 < errors[1] < errors[0] < 0.04
    assert_as_transformers(model, prompt[:, :9], new=12, ours=K6 | {"prefill_chunk_size": 4})


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("llama", {}), ("gemma3_text", {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]})],
)
@pytest.mark.usefixtures("rows_apart")
def test_the_default_samples_from_it_in_chunks_and_shared_pages_with_no_other_sketch(family, overrides):
    model, prompt = model_of(family, **overrides), random_tokens(1, 700)
    settings = {"num_return_sequences": 3, "do_sample": True, "prefill_chunk_size": 200, "seed": 0}
    with sfi_compile.report() as report:
        output = generate(model, prompt, None, 6, SAMPLING, **settings, **K6)
    assert output.cache.page_table.is_paged and report.kv_read_share < 0.6 and not output.cache.sketch_bytes
    plain, mask = generate(model, prompt, None, 6, SAMPLING, **settings), torch.ones_like(prompt).repeat(3, 1)
    assert 1e-3 < error_from_dense(output, model, mask) < 1.3 * error_from_dense(plain, model, mask)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_outlier_channels_change_nothing(family, monkeypatch):
    model, prompt = model_of(family, initializer_range=0.12), random_tokens(1, 600)

    def error():
        output = generate(model, prompt, None, 8, prefill_chunk_size=200, **K6)
        return error_from_dense(output, model, torch.ones_like(prompt))

    before, dense = error(), model(prompt).logits
    assert_close(plant_outliers(model, 100)(prompt).logits, dense)
    assert error() < 1.3 * before
    balances._found.clear()
    monkeypatch.setattr(balances, "balance_of", lambda query, keys: torch.ones_like(keys[:, 0]))
    assert error() > 3 * before


def test_nor_does_a_large_key_bias_or_one_large_value():
    model, prompt = (
        model_of("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e9}),
        random_tokens(1, 600),
    )
    mask, attention = torch.ones_like(prompt), model.model.layers[0].self_attn
    before = error_from_dense(generate(model, prompt, mask, 8, prefill_chunk_size=200, **K6), model, mask)
    attention.k_proj.bias.view(2, 2, -1)[..., -2:] = 200
    assert error_from_dense(generate(model, prompt, mask, 8, prefill_chunk_size=200, **K6), model, mask) < 1.3 * before

    def plant(module, inputs, values):
        return values.index_fill(1, torch.tensor([50], device=DEVICE), 3e4) if values.shape[1] > 50 else values

    attention.v_proj.register_forward_hook(plant)
    assert error_from_dense(generate(model, prompt, mask, 8, **K6), model, mask) < 0.03


def test_hooks_do_not_see_the_pass_that_finds_the_balance():
    model, widths = model_of(), []
    model.model.layers[0].register_forward_hook(lambda module, inputs, output: widths.append(inputs[0].shape[1]))
    generate(model, random_tokens(1, 30), new=1, **K6)
    assert widths == [30]


@pytest.mark.filterwarnings("ignore::sfi_compile.SFIWarning")  # of prompts that replace a conversation
def test_any_history_of_turns_crops_forks_and_shared_prefixes_stays_near_dense():
    model, chance, rows, cache = model_of(), random.Random(0), random_tokens(1, 400), None
    forms = set()
    for _ in range(12):
        kept = chance.choice([rows.shape[1], chance.randrange(1, min(rows.shape[1], 700))])
        order = chance.choices(range(len(rows)), k=2)
        prompt = torch.cat([rows[order, :kept], random_tokens(2, chance.choice([0, 1, 5, 130, 300]))], 1)
        output = generate(model, prompt, None, 3, {"preset": "dense"}, cache=cache, **K6)
        assert error_from_dense(output, model, torch.ones_like(prompt)) < 0.05
        assert cache is None or min(output.reused_tokens) >= kept - 128
        rows, cache = output.sequences, chance.choice([output.cache, copy.copy(output.cache)])
        assert_edges_are_of_its_rows(cache)
        forms.add(cache.page_table.is_paged)
    assert forms == {True, False}


def test_an_interrupt_before_a_cut_row_has_its_edges_again_leaves_it_to_the_next_call(monkeypatch):
    model, prompt = model_of(), random_tokens(1, 200)
    cache = generate(model, prompt, new=0, **K6).cache
    expected = generate(model, prompt[:, :150], new=2, cache=copy.copy(cache))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Cache, "_restore_edges", lambda self: 1 / 0)
        generate(model, prompt[:, :150], new=2, cache=cache)
    assert torch.equal(
        torch.stack(generate(model, prompt[:, :150], new=2, cache=cache).logits), torch.stack(expected.logits)
    )


@pytest.mark.parametrize("cache_dtype", ["k6v6", "k8v6"])
def test_a_conversation_a_fork_and_a_smaller_file_keep_it(tmp_path, cache_dtype):
    model, prompt = model_of(dtype=torch.bfloat16), random_tokens(2, 2000)
    first = generate(model, prompt, mask := left_padding(prompt, 0, 1950), 4, cache_dtype=cache_dtype)
    sfi_compile.save_cache(model, first.cache, path := tmp_path / "cache")
    sfi_compile.save_cache(model, generate(model, prompt, mask, 4).cache, tmp_path / "plain")
    assert path.stat().st_size < (tmp_path / "plain").stat().st_size / (2.3 if cache_dtype == "k6v6" else 2)
    mask = torch.cat([mask, mask[:, -4:]], 1)
    caches = copy.copy(first.cache), sfi_compile.load_cache(model, path), first.cache
    forked, loaded, own = (generate(model, first.sequences, mask, 4, cache=cache) for cache in caches)
    assert own.reused_tokens == loaded.reused_tokens == (2003, 53) and loaded.cache.dtype == cache_dtype
    assert all(torch.equal(torch.stack(each.logits), torch.stack(own.logits)) for each in (forked, loaded))
    with safe_open(path, "pt") as file:
        assert (file.metadata()["version"], file.metadata()["cache_dtype"]) == ("4", cache_dtype)


@pytest.mark.parametrize("needs", [{"exact": True}, {"options": PAPER | {"selected": 200}}], ids=["exact", "paper"])
def test_what_needs_the_models_dtype_feeds_the_prompt_again(needs):
    model, prompt = tiny_model(), random_tokens(1, 60)
    cache = generate(model, prompt, new=0, **K6).cache
    output = assert_as_transformers(model, prompt, new=4, cache=cache, **needs)
    assert output.reused_tokens == (0,) and output.cache is cache and cache.dtype == "model"
    assert assert_as_transformers(model, output.sequences, new=2, cache=cache, **needs).reused_tokens[0] >= 59


def test_fast_has_it_on_a_gpu_unless_another_dtype_is_named_or_needed():
    model, prompt, fast = tiny_model(), random_tokens(1, 20), {"preset": "fast"}
    assert (
        sfi_compile.Config(**fast).cache_dtype_on("cuda") == "k6v6"
        and sfi_compile.Config().cache_dtype_on("cuda") == "model"
    )
    assert generate(model, prompt, None, 1, fast).cache.dtype == ("k6v6" if DEVICE.type == "cuda" else "model")
    for settings in ({"cache_dtype": "model"}, {"exact": True}, {"cache": generate(model, prompt, new=0).cache}):
        assert generate(model, prompt, None, 1, fast, **settings).cache.dtype == "model"


def test_what_cannot_use_it_is_refused_and_leaves_the_cache_whole():
    model, prompt = tiny_model(), random_tokens(1, 20)
    narrow, wide = (generate(model, prompt, new=0, **settings).cache for settings in (K6, {}))
    for settings, message in [
        ({"exact": True, "cache": narrow, **K6}, "exact=True gives the dense model's output"),
        ({"options": PAPER, **K6}, "the paper's method needs"),
        ({"cache": wide, **K6}, "begun with cache_dtype='model'"),
        ({"cache": narrow, "cache_dtype": "k8v6"}, "begun with cache_dtype='k6v6'"),
        ({"cache_dtype": "fp8"}, "k6v6"),
    ]:
        with pytest.raises(ValueError, match=message):
            generate(model, prompt, **settings)
    assert [generate(model, prompt, new=0, cache=cache).reused_tokens for cache in (narrow, wide)] == [(20,)] * 2
    with pytest.raises(ValueError, match="each layer has a window"):
        generate(tiny_model("mistral", sliding_window=8), prompt, **K6)
