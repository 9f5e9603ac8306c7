"""Finds the tokenizer of the transformers model that a weight belongs to.

A model remembers only its name, not the revision, subfolder or cache that it came from, nor whether the network was
allowed. So the search stays on this machine, and tells checkpoints of one name apart by their embedding.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sfi_compile.checks import first_line
from sfi_compile.torch_private.modules import calling_frames

_by_weight = WeakIdKeyDictionary()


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


def find_tokenizer(weight: Tensor | None, holders: Iterable[Any]) -> Any:
    """The tokenizer of the checkpoint that `weight` came from, or None. Its model is in or among `holders`."""
    if weight is not None and weight not in _by_weight:
        modules = (module for holder in holders if isinstance(holder, torch.nn.Module) for module in holder.modules())
        named = (module for module in modules if getattr(module, "name_or_path", None))
        model = next((module for module in named if any(each is weight for each in module.parameters())), None)
        _by_weight[weight] = None if model is None else next(_candidates(str(model.name_or_path), weight), None)
    return None if weight is None else _by_weight[weight]


def _candidates(name: str, weight: Tensor) -> Iterator[Any]:
    """The tokenizers that may be the checkpoint's, the most certain first."""

    def stored_in(*folders: Path | str) -> Iterator[Any]:
        for folder in folders:
            with contextlib.suppress(ValueError):
                yield load_tokenizer(str(folder), may_download=False)

    for root in _roots(name):
        for config in (*root.glob("config.json"), *root.glob("*/config.json"), *root.glob("*/*/config.json")):
            if _holds(config.parent, weight):
                yield from stored_in(config.parent, root)
    named = [each for each in _callers_tokenizers() if str(getattr(each, "name_or_path", "")) == name]
    if all(tokenizer.get_vocab() == named[0].get_vocab() for tokenizer in named[1:]):
        yield from named
    yield from stored_in(name)


def _callers_tokenizers() -> Iterator[Any]:
    """The tokenizers in a variable of a function that this thread is in, of its module, or of its `self`."""
    from transformers import PreTrainedTokenizerBase

    for frame in calling_frames():
        for scope in (frame.f_locals, frame.f_globals, getattr(frame.f_locals.get("self"), "__dict__", {})):
            yield from (each for each in list(scope.values()) if issubclass(type(each), PreTrainedTokenizerBase))


def _roots(name: str) -> list[Path]:
    """The folder of that name, or else the hub's snapshots of it."""
    from huggingface_hub import constants

    if Path(name).is_dir():
        return [Path(name)]
    snapshots = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]), "snapshots")
    return sorted(snapshots.glob("*"))


def _holds(folder: Path, weight: Tensor) -> bool:
    """Whether the folder's checkpoint holds the weight, judged by its first row alone."""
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
