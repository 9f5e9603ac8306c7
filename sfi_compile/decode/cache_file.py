"""A cache as a safetensors file. docs/reference.md has the format."""

import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sfi_compile.checks import first_line
from sfi_compile.decode.cache import Cache, own_cache
from sfi_compile.decode.layout import PAGE, Layout
from sfi_compile.decode.rows import Checkpoint, Row
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.fingerprint import fingerprint
from sfi_compile.runtime.room import check_memory

FORMAT, VERSION, FP8_VERSION = "sfi_compile cache", "1", "2"
_ROW_FIELDS = ("exact_count", "rewinds", "is_live", "regime", "stem", "media_end", "shift")


@torch.inference_mode(False)
@torch.no_grad()
def save_cache(model: Any, cache: Cache, path: str | os.PathLike[str]) -> None:
    """Write a cache that `generate` returned for `model`. The file appears under `path` whole, or not at all."""
    decoder, target = Decoder(model), Path(path)
    with own_cache(cache).in_use():
        cache.check_fits(decoder)
        if not cache.rows:
            raise ValueError("The cache is empty.")
        # A folder, which also takes away whatever the writer leaves when it fails.
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as folder:
            tensors, rows = _contents(cache)
            about = {"model": fingerprint(decoder), "layers": _layers(cache), "rows": json.dumps(rows)}
            about |= {"format": FORMAT, "version": FP8_VERSION if cache.scales else VERSION}
            try:
                save_file(tensors, draft := Path(folder, "cache"), about)
            except SafetensorError as error:
                raise OSError(f"Cannot write {target}: {first_line(error)}") from None
            with open(draft, "r+b") as file:
                os.fsync(file.fileno())
            os.replace(draft, target)


@torch.inference_mode(False)
@torch.no_grad()
def load_cache(model: Any, path: str | os.PathLike[str]) -> Cache:
    """The cache that `save_cache` wrote for this model, on the model's device."""
    decoder, problem = Decoder(model), f"Cannot load {os.fspath(path)} as a cache:"
    with open(path, "rb"):  # for the system's own word on a missing file or a folder
        pass
    try:
        with safe_open(path, "pt") as file:
            about, stores = file.metadata() or {}, decoder.anatomy.stores
            scales = [torch.ones(2, each.heads, dtype=torch.float32, device=decoder.device) for each in stores]
            cache = Cache(decoder, scales if about.get("version") == FP8_VERSION else None)
            if misfit := _misfit(about, decoder, cache):
                raise ValueError(f"{problem} {misfit}.")
            check_memory("The cache", os.path.getsize(path), decoder.device)
            try:
                _fill(cache, file)
            except (KeyError, TypeError, ValueError, IndexError) as error:
                raise ValueError(f"{problem} it is damaged ({first_line(error)}).") from None
            return cache
    except SafetensorError as error:
        raise ValueError(
            f"{problem} it is cut short, damaged, or not a safetensors file ({first_line(error)})."
        ) from None


def _contents(cache: Cache) -> tuple[dict[str, Tensor], list[dict[str, Any]]]:
    """In pages, so that the file has no spare room."""
    kept = [(number, len(row.marks)) for number, row in enumerate(cache.rows)]
    layout = cache.layout.successor(kept, [max(count, 1) for _, count in kept], in_pages=True)
    sources, targets = cache.layout.moved_pages(layout, kept)
    copy_pages, tensors = cache.layout.copier(sources, layout, targets), {"table": layout.table}
    for index, pool in enumerate(cache.pools):
        tensors[f"pages.{index}"] = copy_pages(
            pool, pool.new_zeros(layout.shape(pool.shape[1], pool.shape[3]), device="cpu")
        )
    tensors |= {f"local.{index}": each.cpu() for index, each in enumerate(cache.local)}
    tensors |= {f"scales.{index}": each.cpu() for index, each in enumerate(cache.scales or ())}
    rows, numbers = [], dict[int, int]()
    for number, row in enumerate(cache.rows):
        tensors[f"marks.{number}"], checkpoints = row.marks.clone(), []
        for length, saved in row.checkpoints:
            if id(saved) not in numbers:
                numbers[id(saved)] = own = len(numbers)
                tensors |= {f"checkpoint.{own}.{index}": each.cpu().contiguous() for index, each in enumerate(saved)}
            checkpoints.append([length, numbers[id(saved)]])
        rows.append({name: getattr(row, name) for name in _ROW_FIELDS} | {"checkpoints": checkpoints})
    return tensors, rows


def _layers(cache: Cache) -> str:
    fields = ("heads", "key_size", "value_size", "window", "is_chunked", "is_latent")
    return json.dumps(
        [{name: getattr(each, name) for name in fields} | {"dtype": str(each.dtype)} for each in cache.stores]
    )


def _misfit(about: dict[str, str], decoder: Decoder, cache: Cache) -> str | None:
    if about.get("format") != FORMAT:
        return "it is a safetensors file that save_cache did not write"
    if about.get("version") not in (VERSION, FP8_VERSION):
        return f"its format has version {about.get('version')}, and this release reads only {VERSION} and {FP8_VERSION}"
    if about.get("layers") != _layers(cache):
        return "it was made by a model with other layers, or in another dtype"
    return (
        None if about.get("model") == fingerprint(decoder) else "it was made by a model with other weights or positions"
    )


def _fill(cache: Cache, file: Any) -> None:
    """Checks every size and index, since a kernel would not."""

    def read(name: str, like: Tensor, *shape: int | None) -> Tensor:
        tensor = file.get_tensor(name)
        fits = tensor.dim() == len(shape) and all(
            size in (None, own) for size, own in zip(shape, tensor.shape, strict=True)
        )
        if not fits or tensor.dtype != like.dtype:
            raise ValueError(f"{name} is {tensor.dtype} {list(tensor.shape)}")
        return tensor.to(like.device, copy=True)

    def read_local(name: str, *leading: int) -> list[Tensor]:
        """A ring may be shorter than it can get."""
        rings = len(cache.local) - len(cache.states)
        shapes = (
            [None if index < rings and axis == 1 else size for axis, size in enumerate(each.shape[1:])]
            for index, each in enumerate(cache.local)
        )
        return [read(f"{name}.{index}", cache.local[index], *leading, *shape) for index, shape in enumerate(shapes)]

    records, integers = json.loads(file.metadata()["rows"]), cache.layout.table
    table = read("table", integers, len(records), None)
    pages = int(table.max()) + 1 if table.numel() and table.min() >= 0 else 0
    cache.pools = [
        read(f"pages.{index}", each, pages, each.shape[1], PAGE, each.shape[3])
        for index, each in enumerate(cache.pools)
    ]
    for index, scales in enumerate(cache.scales or ()):
        if not (scales.copy_(read(f"scales.{index}", scales, *scales.shape)).isfinite() & (scales > 0)).all():
            raise ValueError(f"scales.{index} is not finite and above 0")
    saved = {
        own: tuple(read_local(f"checkpoint.{own}"))
        for own in {own for each in records for _, own in each["checkpoints"]}
    }
    cache.local, cache.layout = read_local("local", len(records)), Layout(table, pages, True)
    for number, record in enumerate(records):
        row = Row(read(f"marks.{number}", integers, None), **{name: record[name] for name in _ROW_FIELDS})
        if len(row.marks) > cache.layout.capacity or not all(isinstance(record[name], int) for name in _ROW_FIELDS):
            raise ValueError(f"row {number} does not fit its pages")
        checkpoints = tuple(Checkpoint(int(length), saved[own]) for length, own in record["checkpoints"])
        cache.rows.append(replace(row, checkpoints=checkpoints))
