"""`save_cache` and `load_cache`."""

import copy
import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from decoding import left_padding, random_tokens, tiny_model
from generating import assert_as_transformers, generate, lora
from kernel_rig import DEVICE
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from shrinking import tiny

from sfi_compile import load_cache, save_cache
from sfi_compile.decode import cache_file

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def saved(tmp_path):
    model, prompt = tiny_model(), random_tokens(1, 200)
    save_cache(model, generate(model, prompt, new=0).cache, path := tmp_path / "cache.safetensors")
    return model, prompt, path


@pytest.mark.filterwarnings("ignore:.*it is latent attention")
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


def released_model():
    folder = Path(__file__).parents[1] / "released/fixtures/model"
    return transformers.AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)


@pytest.mark.parametrize("version", [1, 3])
def test_a_stored_file_opens(version):
    """Never write one again from newer code."""
    cache = load_cache(model := released_model(), FIXTURES / f"cache-{version}.safetensors")
    output = assert_as_transformers(model, torch.arange(3, 40, device=DEVICE)[None], new=1, cache=cache)
    assert output.reused_tokens == (30,)


@pytest.mark.parametrize(("name", "cache_dtype"), [("2", "model"), ("3-fp8", "model"), ("4", "k6v6")])
def test_a_stored_file_of_rounded_k_and_v_opens_but_not_for_exact_mode(name, cache_dtype):
    """Never write one again from newer code."""
    model, ids = released_model(), torch.arange(3, 40, device=DEVICE)[None]
    cache = load_cache(model, FIXTURES / f"cache-{name}.safetensors")
    assert assert_as_transformers(model, ids, new=2, cache=copy.copy(cache), exact=True).reused_tokens == (0,)
    output, dense = generate(model, ids, new=1, cache=cache), model(ids).logits[:, -1]
    assert (output.reused_tokens, cache.dtype) == ((30,), cache_dtype)
    assert 1e-4 < (output.logits[0] - dense).norm() / dense.norm() < 0.15


@pytest.mark.parametrize("name", ["2", "3-fp8"])
def test_an_fp8_file_loses_nothing_in_the_models_dtype_nor_when_it_is_saved_again(name, tmp_path):
    model, stored = released_model(), load_file(path := FIXTURES / f"cache-{name}.safetensors")
    save_cache(model, load_cache(model, path), tmp_path / "again")
    for index, pool in enumerate(load_cache(model, tmp_path / "again").pools):
        scales = stored[f"scales.{index // 2}"][index % 2, :, None, None]
        assert torch.equal(pool.cpu(), stored[f"pages.{index}"].float() * scales) and pool.any()


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_file_is_held_to_what_the_model_computes(version):
    model, path = released_model(), FIXTURES / f"cache-{version}.safetensors"
    hook = model.model.layers[0].register_forward_hook(lambda module, inputs, output: output.flip(-1))
    with hook, pytest.raises(ValueError, match="computes other K and V"):
        load_cache(model, path)
    with (adapted := peft.get_peft_model(model, lora()).eval()).disable_adapter():
        assert load_cache(adapted, path).rows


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


def test_any_changed_bit_is_refused(tmp_path):
    model, path, dice = tiny("gemma3_text"), tmp_path / "cache", random.Random(0)
    save_cache(model, generate(model, random_tokens(2, 200).clamp(min=3), new=0).cache, path)
    whole = path.read_bytes()
    header = 8 + len(whole[8 : 8 + int.from_bytes(whole[:8], "little")].rstrip())
    for place in (*dice.sample(range(header), 100), *dice.sample(range(header + 8, len(whole)), 100)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << dice.randrange(8)]) + whole[place + 1 :])
        with pytest.raises(ValueError, match="Cannot load"):
            load_cache(model, path)


def test_a_later_version_is_named(saved):
    model, _, path = saved
    save_file({"table": torch.ones(1)}, path, {"format": "sfi_compile cache", "version": "5"})
    with pytest.raises(ValueError, match="version 5, and this release reads only 1 to 4"):
        load_cache(model, path)


def test_a_file_with_no_checksum_whose_parts_disagree_is_refused(tmp_path):
    """Its two rows share their first page, and have windows and checkpoints."""
    model = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "windows").to(DEVICE)
    with safe_open(FIXTURES / "cache-1-windows.safetensors", "pt") as file:
        about, tensors = file.metadata(), load_file(FIXTURES / "cache-1-windows.safetensors")
    ids = torch.stack([tensors["marks.0"], tensors["marks.1"]]).to(DEVICE)
    cache = load_cache(model, FIXTURES / "cache-1-windows.safetensors")
    assert (
        assert_as_transformers(model, torch.cat([ids, ids[:, :3]], 1), new=1, cache=cache).reused_tokens == (260,) * 2
    )

    def table(*rows):
        return {"table": torch.tensor(rows)}, {}

    def record(**changes):
        return {}, {"rows": json.dumps([each | changes for each in json.loads(about["rows"])])}

    def rings(length):
        return {name: each[..., :length, :].clone() for name, each in tensors.items() if name.startswith("local")}, {}

    assert tensors["table"].tolist() == [[0, 1, 3, 0], [0, 2, 4, 0]]
    for changed, other in [
        *(table([0, 1, 1, 0], [0, 2, 4, 0]), table([0, 1, 3, 0], [0, 1, 4, 0]), table([0, 1, 3, 0], [0, 2, 3, 0])),
        *(table([0, 1, 3, 0], [2, 0, 4, 0]), table([0, 1, 3, 0], [0, 2, 5, 0]), table([0, 1, 3, 0], [0, 2, -1, 0])),
        *(rings(0), rings(16), ({"local.0": rings(31)[0]["local.0"]}, {})),
        *(record(exact_count=261), record(exact_count=-1), record(rewinds=True), record(is_live=2), record(shift=4)),
        *(record(stem=float("inf")), record(stem=10**30), record(media_end=300), record(regime="0")),
        *(record(checkpoints=each) for each in ([[float("inf"), 0]], [[300, 0]], [[9, 0], [9, 0]], [[9, 77]], [3])),
        *(({}, {"rows": text}) for text in ("[" * 10**5, "[]", "{}", "[{}]", "[1, 2]", "null")),
        ({}, {"version": "2"}),
        ({"marks.0": torch.zeros(9999, dtype=torch.int64)}, {}),
        ({"pages.1": tensors["pages.1"].half()}, {}),
    ]:
        save_file(tensors | changed, path := tmp_path / "cache", about | other)
        with pytest.raises(ValueError, match="damaged"):
            load_cache(model, path)


def built(seed=0, adapter=None, **settings):
    torch.manual_seed(seed)
    model = tiny_model(dtype=torch.bfloat16, vocab_size=4000, **settings)
    return model if adapter is None else peft.get_peft_model(model, lora(**adapter)).eval()


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **more}}


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ({}, {"seed": 1}, "other weights"),
        ({}, {"num_hidden_layers": 3}, "other layers"),
        ({}, {"rms_norm_eps": 2e-6}, "eps"),
        ({}, {"hidden_act": "relu"}, "activation"),
        ({"adapter": {"lora_alpha": 64}}, {"adapter": {"lora_alpha": 65}}, "scaling"),
        (rope("linear"), rope("dynamic"), "rope_type=dynamic"),
        (rope("yarn"), rope("yarn", beta_fast=31), "beta_fast=31"),
    ],
    ids=str,
)
def test_a_file_fits_no_model_with_other_settings(first, second, reason, tmp_path):
    """In 16 bits, where rounding would hide a small difference in what they compute."""
    save_cache(model := built(**first), generate(model, random_tokens(1, 20), new=0).cache, path := tmp_path / "cache")
    assert load_cache(built(**first), path).rows
    with pytest.raises(ValueError, match=reason):
        load_cache(built(**second), path)


def test_a_file_fits_no_model_with_other_weights_and_a_stale_cache_is_not_saved(tmp_path):
    save_cache(
        model := built(), cache := generate(model, random_tokens(1, 20), new=0).cache, path := tmp_path / "cache"
    )
    retrained, swapped, whole = built(), built(), path.read_bytes()
    retrained.model.embed_tokens.weight[1234, 5] *= 1.01
    first, second = swapped.model.layers
    first.mlp, second.mlp = second.mlp, first.mlp
    for other in (retrained, swapped):
        with pytest.raises(ValueError, match="other weights"):
            load_cache(other, path)
    with pytest.raises(ValueError, match="in another dtype"):
        load_cache(built().float(), path)
    model.load_state_dict(retrained.state_dict())
    with pytest.raises(ValueError, match="has changed since it filled the cache"):
        save_cache(model, cache, path)
    assert path.read_bytes() == whole


def test_only_the_adapters_in_use_count(saved):
    model, prompt, path = saved
    model = peft.get_peft_model(model, lora()).eval()
    save_cache(model, generate(model, prompt, new=0).cache, adapted := path.with_name("adapted"))
    model.add_adapter("other", lora(target_modules=["q_proj", "v_proj"], lora_alpha=3))
    assert assert_as_transformers(model.eval(), prompt, new=1, cache=load_cache(model, adapted)).reused_tokens == (199,)
    with model.disable_adapter():
        assert assert_as_transformers(model, prompt, new=1, cache=load_cache(model, path)).reused_tokens == (199,)
    model.set_adapter("other")
    for each in (path, adapted):
        with pytest.raises(ValueError, match="other weights or adapters"):
            load_cache(model, each)


def test_saving_follows_a_link_keeps_permissions_takes_any_name_and_names_it_in_errors(saved, tmp_path):
    model, prompt, path = saved
    cache, link = generate(model, prompt[:, :50], new=0).cache, tmp_path / "link"
    link.symlink_to(path.name)
    path.chmod(0o640)
    for target in (link, tmp_path / ("n" * 250), tmp_path / "ü [1]*"):
        save_cache(model, cache, target)
        assert generate(model, prompt, new=0, cache=load_cache(model, target)).reused_tokens == (50,)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640 and len(os.listdir(tmp_path)) == 4
    os.mkfifo(pipe := tmp_path / "pipe")
    for target in (tmp_path / "missing" / "cache", tmp_path, pipe, tmp_path / ("n" * 300)):
        with pytest.raises(OSError) as caught:
            save_cache(model, cache, target)
        assert caught.value.filename == str(target) and caught.value.filename2 is None
    assert pipe.is_fifo()


WRITER = """
import sys
from sfi_compile.files import replace_file
replace_file(sys.argv[1], lambda draft: (draft.write_text("A user's text."), print(flush=True), input()))
"""


@pytest.mark.parametrize("action", ["save", "load"])
@pytest.mark.slow
def test_what_a_killed_save_left_goes_with_the_next_use_of_its_folder_but_not_while_it_lives(saved, action):
    model, prompt, path = saved
    cache, pipes = generate(model, prompt, new=0).cache, {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    def names_after_use():
        save_cache(model, cache, path) if action == "save" else load_cache(model, path)
        return os.listdir(path.parent)

    with subprocess.Popen([sys.executable, "-c", WRITER, path.with_name("other")], **pipes) as writer:
        writer.stdout.readline()
        assert [name[0] for name in sorted(names_after_use())] == ["c", "s"], "it is not hidden"
        writer.send_signal(signal.SIGKILL)
    assert names_after_use() == [path.name]


def test_a_quantised_model_has_a_fingerprint(tmp_path):
    quantization, model, prompt = pytest.importorskip("torchao.quantization"), tiny_model(), random_tokens(1, 20)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    save_cache(model, generate(model, prompt, new=0).cache, tmp_path / "cache")
    assert generate(model, prompt, new=1, cache=load_cache(model, tmp_path / "cache")).reused_tokens == (19,)
