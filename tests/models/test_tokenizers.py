"""The tokenizer that gives a model its boundaries is that of its own checkpoint, and finding it needs no network."""

import base64
import json
import socket
from functools import partial
from unittest import mock

import huggingface_hub
import pytest
import torch
import transformers
from decoding import (
    PAPER,
    assert_close,
    character_tokenizer,
    decode,
    decode_naive,
    new_cache,
    random_tokens,
    tiny_model,
)
from kernel_rig import DEVICE

import sfi_compile
from sfi_compile.cli import main
from sfi_compile.models import boundaries
from sfi_compile.models.boundaries import boundary_flags
from sfi_compile.models.tokenizers import find_tokenizer, load_tokenizer

NAME, MAIN, OLDER = "tests/tiny", "a" * 40, "b" * 40


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    attempts = []

    def refuse(*address, **keywords):
        attempts.append(address)
        raise OSError("no network")

    load_tokenizer.cache_clear()
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    yield
    assert not attempts


def save(folder, mark):
    """A checkpoint with weights of its own, whose tokenizer can be told by its last token."""
    tokenizer = character_tokenizer()
    tokenizer.add_tokens([mark])
    tokenizer.save_pretrained(folder)
    tiny_model().save_pretrained(folder)


def save_as_the_hub_does(cache):
    repository = cache / "models--tests--tiny"
    for folder, mark in ((MAIN, "main"), (OLDER, "older"), (f"{MAIN}/inner", "inner")):
        save(repository / "snapshots" / folder, mark)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(MAIN)


def load(name, **where):
    """Even with `local_files_only`, transformers would ask the hub for an adapter."""
    with mock.patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True):
        return transformers.AutoModelForCausalLM.from_pretrained(name, **where)


def mark_found_for(model):
    tokenizer = find_tokenizer(model.get_input_embeddings().weight, [model])
    return tokenizer and tokenizer.convert_ids_to_tokens(len(tokenizer) - 1)


@pytest.mark.parametrize(
    ("where", "mark"), [({}, "main"), ({"revision": OLDER}, "older"), ({"subfolder": "inner"}, "inner")]
)
def test_a_revision_and_a_subfolder_have_their_own(where, mark, tmp_path):
    save_as_the_hub_does(tmp_path / "hub")
    model = load(NAME, local_files_only=True, dtype=torch.bfloat16, **where)
    assert mark_found_for(model) == mark


def test_a_subfolder_of_a_local_folder(tmp_path):
    save(tmp_path, "outer")
    save(tmp_path / "inner", "inner")
    assert mark_found_for(load(tmp_path, subfolder="inner")) == "inner"


def test_from_another_cache_dir_it_is_the_one_that_the_user_loaded_or_none(tmp_path):
    save_as_the_hub_does(tmp_path / "other")
    where = {"cache_dir": tmp_path / "other", "local_files_only": True, "revision": OLDER}
    assert mark_found_for(load(NAME, **where)) is None
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, **where)
    model = load(NAME, **where)
    assert find_tokenizer(model.get_input_embeddings().weight, [model]) is tokenizer


@pytest.mark.parametrize("way", ["generate", "wrapped", "forward", "function"])
def test_each_way_in_finds_each_models_own(way, tmp_path, monkeypatch):
    found, table = [], boundaries.table_from_tokenizer
    monkeypatch.setattr(boundaries, "table_from_tokenizer", lambda *args: (found.append(args[0]), table(*args))[1])
    options, tokens = {"preset": "paper", "compiler": "eager"}, random_tokens(1, 12)
    function = torch.compile(lambda model, *args, **kwargs: model(*args, **kwargs), backend="sfi", options=options)
    for mark in ("first", "second"):
        save(tmp_path / mark, mark)
        model = load(tmp_path / mark).to(DEVICE)
        if way == "generate":
            sfi_compile.generate(model, tokens, None, 3, options)
        else:
            compiled = torch.compile(model if way == "wrapped" else model.forward, backend="sfi", options=options)
            step = partial(function, model) if way == "function" else compiled
            decode(model, step, new_cache(model, "static"), tokens, 10)
        assert found[-1].convert_ids_to_tokens(len(found[-1]) - 1) == mark


@pytest.fixture
def mistral(tmp_path):
    """A checkpoint with a Tekken tokenizer of 32 special tokens and one token a byte."""
    pytest.importorskip("mistral_common")
    vocabulary = [
        {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None}
        for byte in range(256)
    ]
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 288, "default_num_special_tokens": 32}
    tiny_model("mistral", vocab_size=288, sliding_window=None).save_pretrained(tmp_path)
    config = {"pattern": r"\s+|\S+", "version": "v3", **sizes}
    (tmp_path / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocabulary}))
    return str(tmp_path)


def test_mistrals_own_tokenizer_gives_boundaries(mistral):
    tokenizer = transformers.AutoTokenizer.from_pretrained(mistral)
    assert type(tokenizer).__name__ == "MistralCommonBackend"
    ids = tokenizer.encode("a. b，c。d", add_special_tokens=False)
    assert [index for index, flag in enumerate(boundary_flags(tokenizer, ids)) if flag] == [1, 2, 10]


def test_mistrals_own_tokenizer_is_found_from_the_model(mistral, capsys, tmp_path):
    model = load(mistral).to(DEVICE)
    point, prompt, method = 32 + ord("."), random_tokens(1, 40), PAPER
    forced = {"sequence_bias": [[[point], 100.0]], "output_logits": True, "return_dict_in_generate": True}
    with sfi_compile.report() as report:
        output = torch.compile(model, backend="sfi", options=method).generate(prompt, max_new_tokens=9, **forced)
    expected, _ = decode_naive(model, output.sequences[:, :-1], 40, boundary_ids=[point], **method)
    assert_close(torch.stack(output.logits[1:], 1), expected)
    assert report.slow_share == 0.5

    (tmp_path / "prompt.txt").write_text("One. Two.")
    assert main(["generate", mistral, str(tmp_path / "prompt.txt"), "--max-new-tokens", "4"]) == 0
    assert "decode steps 3" in " ".join(capsys.readouterr().out.split())
