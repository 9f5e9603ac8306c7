"""Finds the tokenizer of the transformers model that a graph belongs to.

A model remembers only its name, not the revision, subfolder or cache that it came from, nor whether the network was
allowed. So the search stays on this machine, and tells checkpoints of one name apart by their embedding.
"""

import contextlib
import functools
import gc
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sfi_compile.checks import first_line

_by_embedding = WeakIdKeyDictionary()


@functools.cache
def load_tokenizer(name: str, may_download: bool = True) -> Any:
    from transformers import AutoTokenizer

    problem = "it holds no vocabulary"
    for local_files_only in (True, False) if may_download else (True,):
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=local_files_only, trust_remote_code=False)
        except Exception as error:  # transformers raises many kinds, depending on which file is missing
            problem = first_line(error)
            continue
        # Given only a model's config, transformers makes up a tokenizer of special tokens alone.
        if len(tokenizer) > len(getattr(tokenizer, "get_added_vocab", dict)()) + 1:
            return tokenizer
    raise ValueError(f"Cannot load the tokenizer {name!r}: {problem}")


def find_tokenizer(embedding_weight: Tensor) -> Any:
    """That of the checkpoint that this embedding was loaded from, or None."""
    if embedding_weight not in _by_embedding:
        name = _checkpoint_name(embedding_weight)
        _by_embedding[embedding_weight] = next(_candidates(name, embedding_weight), None) if name else None
    return _by_embedding[embedding_weight]


def _candidates(name: str, weight: Tensor) -> Iterator[Any]:
    """The most certain first."""

    def stored_in(*folders: Path | str) -> Iterator[Any]:
        for folder in folders:
            with contextlib.suppress(ValueError):
                yield load_tokenizer(str(folder), may_download=False)

    for root in _roots(name):
        for config in (*root.glob("config.json"), *root.glob("*/config.json"), *root.glob("*/*/config.json")):
            if _holds(config.parent, weight):
                yield from stored_in(config.parent, root)
    live = _instances_of("transformers.tokenization_utils_base", "PreTrainedTokenizerBase")
    named = [tokenizer for tokenizer in live if str(getattr(tokenizer, "name_or_path", "")) == name]
    if all(tokenizer.get_vocab() == named[0].get_vocab() for tokenizer in named[1:]):
        yield from named
    yield from stored_in(name)


def _roots(name: str) -> list[Path]:
    """The folder of that name, or else the hub's snapshots of it."""
    from huggingface_hub import constants

    if Path(name).is_dir():
        return [Path(name)]
    snapshots = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]), "snapshots")
    return sorted(snapshots.glob("*"))


def _holds(folder: Path, weight: Tensor) -> bool:
    """By the first row alone."""
    from safetensors import SafetensorError, safe_open

    if type(weight) not in (Tensor, torch.nn.Parameter) or weight.is_meta:
        return False
    row = weight.detach()[:1].cpu()
    for path in folder.glob("*.safetensors"):
        with contextlib.suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
            alike = (each for each in map(file.get_slice, file.keys()) if each.get_shape() == list(weight.shape))
            if any(torch.equal(each[:1].to(row.dtype), row) for each in alike):
                return True
    return False


def _checkpoint_name(weight: Tensor) -> str | None:
    # A backend gets tensors but no model, and the model may be behind any function of the user's.
    for model in _instances_of("transformers.modeling_utils", "PreTrainedModel"):
        if getattr(model, "name_or_path", None) and any(parameter is weight for parameter in model.parameters()):
            return str(model.name_or_path)
    return None


def _instances_of(module: str, name: str) -> list[Any]:
    """The garbage collector knows them, since instances refer to their class."""
    if module not in sys.modules:
        return []
    classes = [getattr(sys.modules[module], name)]
    for each in classes:
        classes += each.__subclasses__()
    return [each for each in gc.get_referrers(*classes) if type(each) in classes]
