"""`cache_dtype="fp8"`, against transformers on a cache that is rounded the same way."""

import copy
from pathlib import Path

import pytest
import torch
import transformers
from decoding import assert_close, assert_differs, left_padding, random_tokens, tiny_model
from generating import generate
from kernel_rig import DEVICE
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import sfi_compile

FP8 = {"cache_dtype": "fp8"}


def rounded_logits(model, sequence, prompt_length, scales):
    """A prompt that is one chunk attends to its own K and V as they are, and a step to its own rounded."""

    def rounded(pair, layer):
        scaled = zip(pair, scales[layer][..., None, None], strict=True)
        return [(each / scale).to(torch.float8_e4m3fn).float() * scale for each, scale in scaled]

    class Rounding(transformers.DynamicCache):
        def update(self, keys, values, layer, *others, **named):
            stored = super().update(*rounded((keys, values), layer), layer, *others, **named)
            return stored if keys.shape[2] == 1 else (keys, values)

    cache, parts = Rounding(), [sequence[:, :prompt_length], *sequence[:, prompt_length:-1].split(1, 1)]
    return torch.stack([model(part, past_key_values=cache).logits[:, -1] for part in parts])


def error_of(output, model, prompt_length):
    exact = model(output.sequences[:, :-1]).logits[:, prompt_length - 1 :]
    return (torch.stack(output.logits, 1) - exact).norm() / exact.norm()


def test_it_is_dense_attention_on_rounded_k_and_v_in_a_byte_an_element():
    model, prompt = tiny_model(), random_tokens(2, 40)
    output, wide = (generate(model, prompt, None, 6, **settings) for settings in (FP8, {}))
    assert_close(torch.stack(output.logits), rounded_logits(model, output.sequences, 40, output.cache.scales))
    assert_differs(output.logits[1], wide.logits[1])
    assert output.cache.nbytes * 4 == wide.cache.nbytes


@pytest.mark.parametrize("size", [1e-4, 1e4])
def test_the_scales_follow_the_model(size):
    model, prompt = tiny_model(), random_tokens(1, 40)
    before = generate(model, prompt, None, 4, **FP8)
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight *= size
        layer.self_attn.o_proj.weight /= size
    assert error_of(generate(model, prompt, None, 4, **FP8), model, 40) < 2 * error_of(before, model, 40) < 0.3


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("llama", {}), ("gemma3_text", {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]})],
)
def test_the_default_samples_from_it_in_chunks_and_shared_pages(family, overrides):
    model, prompt = tiny_model(family, initializer_range=0.05, **overrides), random_tokens(1, 700)
    settings = {"num_return_sequences": 3, "do_sample": True, "prefill_chunk_size": 256, **FP8}
    with sfi_compile.report() as report:
        output = generate(model, prompt, None, 6, {"selected": 150, "recent": 128}, **settings)
    assert output.cache.page_table.is_paged and report.kv_read_share < 0.6
    assert 1e-3 < error_of(output, model, 700) < 0.25


def test_a_conversation_a_fork_and_a_file_keep_it(tmp_path):
    model, prompt = tiny_model(), random_tokens(2, 200)
    first = generate(model, prompt, mask := left_padding(prompt, 0, 150), 4, **FP8)
    sfi_compile.save_cache(model, first.cache, path := tmp_path / "cache")
    mask = torch.cat([mask, mask[:, -4:]], 1)
    caches = copy.copy(first.cache), sfi_compile.load_cache(model, path), first.cache
    forked, loaded, own = (generate(model, first.sequences, mask, 4, cache=cache) for cache in caches)
    assert own.reused_tokens == loaded.reused_tokens == (203, 53) and own.cache.pools[0].itemsize == 1
    assert_close(torch.stack(loaded.logits), torch.stack(own.logits))
    assert torch.equal(torch.stack(forked.logits), torch.stack(own.logits))

    with safe_open(path, "pt") as file:
        about, tensors = file.metadata(), {name: each.clone() for name, each in load_file(path).items()}
    assert about["version"] == "3"
    save_file(tensors | {"scales.1": tensors["scales.1"] * 0}, path, about)
    with pytest.raises(ValueError, match="it is damaged"):
        sfi_compile.load_cache(model, path)


def test_a_file_of_version_2_opens():
    """Never write it again from newer code."""
    model = transformers.AutoModelForCausalLM.from_pretrained(Path(__file__).parents[1] / "released/fixtures/model")
    cache = sfi_compile.load_cache(model.to(DEVICE), Path(__file__).parent / "fixtures/cache-2.safetensors")
    output = generate(model, torch.arange(3, 40, device=DEVICE)[None], new=1, cache=cache)
    assert output.reused_tokens == (30,) and 1e-4 < error_of(output, model, 37) < 0.15


def test_what_cannot_use_it_is_refused_and_leaves_the_cache_whole():
    model, prompt = tiny_model(), random_tokens(1, 20)
    narrow, wide = (generate(model, prompt, new=0, **settings).cache for settings in (FP8, {}))
    for settings, message in [
        ({"exact": True, **FP8}, "exact=True cannot use one"),
        ({"exact": True, "cache": narrow}, "exact=True cannot use one"),
        ({"cache": wide, **FP8}, "begun without cache_dtype"),
        ({"cache_dtype": "int8"}, "Did you mean 'fp8'"),
    ]:
        with pytest.raises(ValueError, match=message):
            generate(model, prompt, **settings)
    assert [generate(model, prompt, new=0, cache=cache).reused_tokens for cache in (narrow, wide)] == [(20,)] * 2
