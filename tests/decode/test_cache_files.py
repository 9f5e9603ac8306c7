"""`save_cache` and `load_cache`."""

import copy
import json
import os
from pathlib import Path

import pytest
import torch
import transformers
from decoding import left_padding, random_tokens, tiny_model
from generating import assert_as_transformers, generate
from kernel_rig import DEVICE
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from shrinking import tiny

from sfi_compile import load_cache, save_cache
from sfi_compile.decode import cache_file


@pytest.fixture
def saved(tmp_path):
    model, prompt = tiny_model(), random_tokens(1, 200)
    save_cache(model, generate(model, prompt, new=0).cache, path := tmp_path / "cache.safetensors")
    return model, prompt, path


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "lfm2", "deepseek_v3"])
def test_a_loaded_cache_goes_on_and_goes_back_as_the_saved_one_would(name, tmp_path):
    model, prompt = tiny(name), random_tokens(2, 300).clamp(min=3)
    mask = left_padding(prompt, 0, 190)
    cache = generate(model, prompt, mask, 0).cache
    save_cache(model, cache, str(tmp_path / "cache"))
    assert os.listdir(tmp_path) == ["cache"]
    other = copy.deepcopy(model)
    for ids in (torch.cat([prompt, prompt[:, :4]], 1), prompt[:, :-3]):
        expected = generate(model, ids, left_padding(ids, 0, 190), 1, cache=copy.copy(cache)).reused_tokens
        output = assert_as_transformers(
            other, ids, left_padding(ids, 0, 190), 1, cache=load_cache(other, tmp_path / "cache")
        )
        assert output.reused_tokens == expected and expected[0] >= 284


def test_a_file_of_version_1_opens():
    """Never write it again from newer code."""
    model = transformers.AutoModelForCausalLM.from_pretrained(Path(__file__).parents[1] / "released/fixtures/model")
    cache = load_cache(model.to(DEVICE), Path(__file__).parent / "fixtures/cache-1.safetensors")
    assert assert_as_transformers(
        model, torch.arange(3, 40, device=DEVICE)[None], new=1, cache=cache
    ).reused_tokens == (30,)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(saved, monkeypatch):
    (model, prompt, path), write = saved, cache_file.save_file
    before, cache = path.read_bytes(), generate(model, prompt[:, :50], new=0).cache

    def fill_the_disk(tensors, draft, metadata):
        write(tensors, draft, metadata)
        os.truncate(draft, 100)
        raise OSError("No space left on device")

    monkeypatch.setattr(cache_file, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        save_cache(model, cache, path)
    assert os.listdir(path.parent) == [path.name] and path.read_bytes() == before
    assert generate(model, prompt, new=0, cache=cache).reused_tokens == (50,)
    with pytest.raises(ValueError, match="belongs to another model"):
        save_cache(tiny_model(), cache, path)


def test_a_file_that_is_cut_short_or_foreign_is_named_as_such(saved):
    model, _, path = saved
    whole = path.read_bytes()
    for content in (b"", whole[:5], whole[:300], whole[:-1], b"Some notes.\n" * 99):
        path.write_bytes(content)
        with pytest.raises(
            ValueError, match=f"Cannot load {path} as a cache: it is cut short, damaged, or not a safet"
        ):
            load_cache(model, path)
    save_file({"weight": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="save_cache did not write"):
        load_cache(model, path)
    with pytest.raises(FileNotFoundError):
        load_cache(model, path.with_name("other"))


def test_a_file_whose_parts_disagree_is_refused(saved):
    model, _, path = saved
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    with safe_open(path, "pt") as file:
        about = file.metadata()
    for changed, other, message in [
        ({}, {"version": "3"}, "version 3, and this release reads only 1 and 2"),
        ({}, {"version": "2"}, "it is damaged"),
        ({"table": tensors["table"] + 5}, {}, "it is damaged"),
        ({"marks.0": torch.zeros(9999, dtype=torch.int64)}, {}, "it is damaged"),
        ({"pages.1": tensors["pages.1"].half()}, {}, "it is damaged"),
        ({}, {"rows": json.dumps([{}])}, "it is damaged"),
    ]:
        save_file(tensors | changed, path, about | other)
        with pytest.raises(ValueError, match=message):
            load_cache(model, path)


def test_a_file_fits_only_its_model(saved):
    model, _, path = saved
    tuned, stretched = copy.deepcopy(model), copy.deepcopy(model)
    tuned.model.layers[1].mlp.up_proj.weight += 1e-4
    stretched.config.rope_parameters["rope_theta"] *= 2
    for other in (tuned, stretched, tiny_model()):
        with pytest.raises(ValueError, match="a model with other weights or positions"):
            load_cache(other, path)
    for other in (tiny_model(num_hidden_layers=3), copy.deepcopy(model).bfloat16()):
        with pytest.raises(ValueError, match="other layers, or in another dtype"):
            load_cache(other, path)


def test_a_quantised_model_has_a_fingerprint(tmp_path):
    quantization, model, prompt = pytest.importorskip("torchao.quantization"), tiny_model(), random_tokens(1, 20)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    save_cache(model, generate(model, prompt, new=0).cache, tmp_path / "cache")
    assert generate(model, prompt, new=1, cache=load_cache(model, tmp_path / "cache")).reused_tokens == (19,)
