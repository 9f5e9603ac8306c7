"""A cache as a safetensors file. docs/reference.md has the format."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sfi_compile.checks import first_line
from sfi_compile.decode import file_model
from sfi_compile.decode.file_contents import coding_in, contents_of, fill_from
from sfi_compile.decode.kv_cache.cache import Cache, own_cache
from sfi_compile.decode.kv_cache.origin import Origin
from sfi_compile.files import remove_unfinished, replace_file
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.makeup import Makeup
from sfi_compile.runtime.ops import made_current
from sfi_compile.runtime.room import check_memory

FORMAT, VERSION = "sfi_compile cache", "4"
_UNCHECKED_VERSIONS, _CHECKED_VERSIONS = ("1", "2"), ("3", VERSION)
_DAMAGE = (KeyError, TypeError, ValueError, IndexError, AttributeError, OverflowError, RecursionError)


@torch.inference_mode(False)
@torch.no_grad()
def save_cache(model: Any, cache: Cache, path: str | os.PathLike[str]) -> None:
    """Write a cache that `generate` returned for `model`. The file appears under `path` whole, or not at all."""
    decoder = Decoder(model)

    def save() -> None:
        cache.check_fits(decoder)
        if not cache.rows:
            raise ValueError("The cache is empty.")
        if cache.origin != (origin := Origin.of(makeup := Makeup(decoder))):
            problem = "The model has changed since it filled the cache"
            raise ValueError(f"{problem}. Change it back, or first pass the cache to generate, which fills it anew.")
        (tensors, rows), (probes, about) = contents_of(cache), file_model.describe(decoder, makeup, origin)
        cache.origin = origin.after_running(decoder)
        tensors, about = tensors | probes, about | {"format": FORMAT, "version": VERSION, "rows": json.dumps(rows)}
        about["cache_dtype"] = cache.dtype
        about["checksum"] = _checksum(about, tensors, tensors.__getitem__)
        replace_file(path, lambda draft: _write(tensors, draft, about))

    with made_current(decoder.device):
        own_cache(cache).use(save)


@torch.inference_mode(False)
@torch.no_grad()
def load_cache(model: Any, path: str | os.PathLike[str]) -> Cache:
    """The cache that `save_cache` wrote for this model, on the model's device."""
    decoder = Decoder(model)
    remove_unfinished(path)
    with open(path, "rb"):  # for the system's own word on a missing file or a folder
        pass
    try:
        with made_current(decoder.device), safe_open(path, "pt") as file:
            return _load(decoder, file, os.path.getsize(path))
    except SafetensorError as error:
        reason = f"it is cut short, damaged, or not a safetensors file ({first_line(error)})"
    except file_model.Misfit as error:
        reason = str(error)
    raise ValueError(f"Cannot load {os.fspath(path)} as a cache: {reason}.")


def _load(decoder: Decoder, file: Any, size: int) -> Cache:
    about = file.metadata() or {}
    if about.get("format") != FORMAT:
        raise file_model.Misfit("it is a safetensors file that save_cache did not write")
    if (version := about.get("version")) not in (*_UNCHECKED_VERSIONS, *_CHECKED_VERSIONS):
        raise file_model.Misfit(f"its format has version {version}, and this release reads only 1 to {VERSION}")
    check_memory("The cache", size, decoder.device)
    checksum = about.pop("checksum", None)
    if (version in _CHECKED_VERSIONS or checksum) and checksum != _checksum(about, file.keys(), file.get_tensor):
        raise file_model.Misfit("it is damaged (its checksum does not match)")
    file_model.check_layers(about, decoder)
    is_fp8, makeup = version == "2" or (version == "3" and "scales.0" in set(file.keys())), Makeup(decoder)
    origin = Origin.of(makeup)
    try:
        cache = Cache(decoder, coding_in(file, decoder))
        fill_from(file, cache, is_fp8)
        stored = file_model.read(file) if version in _CHECKED_VERSIONS else None
    except _DAMAGE as error:
        raise file_model.Misfit(f"it is damaged ({first_line(error)})") from None
    if stored is None:
        file_model.check_by_contents(about.get("model"), cache, decoder, makeup, is_fp8)
    else:
        file_model.check(stored, decoder, makeup, origin)
    if is_fp8:  # whose rounded K and V exact mode must not take for the dense model's
        cache.hold(cache.pools, cache.page_table, [replace(row, exact_count=0) for row in cache.rows], cache.local)
    cache.origin = origin.after_running(decoder)
    return cache


def _checksum(about: dict[str, str], names: Iterable[str], tensor_named: Callable[[str], Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(about, sort_keys=True).encode())
    for name in sorted(names):
        tensor = tensor_named(name)
        digest.update(json.dumps([name, str(tensor.dtype), tensor.shape]).encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data if tensor.numel() else b"")
    return digest.hexdigest()


def _write(tensors: dict[str, Tensor], draft: Path, about: dict[str, str]) -> None:
    try:
        save_file(tensors, draft, about)
    except SafetensorError as error:  # whose text is all that holds the system's error
        number = re.search(r"os error (\d+)", str(error))
        raise (OSError(int(number[1]), os.strerror(int(number[1]))) if number else OSError("Cannot write")) from error
