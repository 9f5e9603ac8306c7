"""A cache's rows and tensors as a file holds them. Reading checks every size and index, since a kernel would not."""

import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sfi_compile.config import CACHE_DTYPES, MODEL_DTYPE
from sfi_compile.decode.kv_cache.cache import Cache
from sfi_compile.decode.kv_cache.forms import Coding, codable_stores, pool_parts, ring_size
from sfi_compile.decode.kv_cache.page_table import PAGE, PageTable, bucket
from sfi_compile.decode.kv_cache.rows import Checkpoint, Row
from sfi_compile.models.decoder import Decoder

_FLAGS, _COUNTS = ("rewinds", "is_live"), ("exact_count", "regime", "stem", "media_end", "shift", "turn")


def contents_of(cache: Cache) -> tuple[dict[str, Tensor], list[dict[str, Any]]]:
    """The tensors and the rows' records. K and V are in pages, so that the file has no spare room."""
    kept = [(number, row.length) for number, row in enumerate(cache.rows)]
    page_table = cache.page_table.successor(kept, [max(count, 1) for _, count in kept], in_pages=True)
    copy_pages, _ = cache.page_table.copiers(page_table, kept)
    tensors = {"table": page_table.entries}
    for index, pool in enumerate(cache.pools):
        pages = pool.new_zeros(page_table.shape(pool.shape[1], pool.shape[3]), device="cpu")
        tensors[f"pages.{index}"] = copy_pages(pool, pages)
    tensors |= {f"local.{index}": each.cpu() for index, each in enumerate(cache.local)}
    tensors |= {f"balance.{store}": cache.coding.balances[store].cpu() for store in cache.coded_stores if cache.coding}
    rows, numbers = [], dict[int, int]()
    for number, row in enumerate(cache.rows):
        tensors[f"marks.{number}"], checkpoints = row.token_keys.clone(), []
        for length, saved in row.checkpoints:
            if id(saved) not in numbers:
                numbers[id(saved)] = own = len(numbers)
                tensors |= {f"checkpoint.{own}.{index}": each.cpu().contiguous() for index, each in enumerate(saved)}
            checkpoints.append([length, numbers[id(saved)]])
        rows.append({name: getattr(row, name) for name in (*_FLAGS, *_COUNTS)} | {"checkpoints": checkpoints})
    return tensors, rows


def coding_in(file: Any, decoder: Decoder) -> Coding | None:
    cache_dtype, stores = file.metadata().get("cache_dtype", MODEL_DTYPE), decoder.spec.stores
    _require(cache_dtype in CACHE_DTYPES, "its cache_dtype is unknown")
    sizes = {store: (stores[store].heads, stores[store].key_size) for store in codable_stores(decoder)}
    balances = ((store, _factors(file, f"balance.{store}", *size).to(decoder.device)) for store, size in sizes.items())
    return None if cache_dtype == MODEL_DTYPE else Coding(cache_dtype, dict(balances))


def _factors(file: Any, name: str, *shape: int) -> Tensor:
    factors = file.get_tensor(name).clone()
    _require(
        factors.shape == shape and factors.dtype == torch.float32, f"{name} is {factors.dtype} {list(factors.shape)}"
    )
    _require((factors.isfinite() & (factors > 0)).all(), f"{name} is not finite and above 0")
    return factors


def fill_from(file: Any, cache: Cache, is_fp8: bool) -> None:
    """Fills a new cache, into which FP8 pages are widened. Damage raises whichever built-in error it leads to."""

    def read(name: str, like: Tensor, *shape: int | None) -> Tensor:
        tensor = file.get_tensor(name)
        fits = tensor.dim() == len(shape) and all(size in (None, tensor.size(axis)) for axis, size in enumerate(shape))
        _require(fits and tensor.dtype == like.dtype, f"{name} is {tensor.dtype} {list(tensor.shape)}")
        return tensor.to(like.device, copy=True)

    def read_local(name: str, *leading: int) -> list[Tensor]:
        """Reads local state, in which a ring may be shorter than it can get."""
        shapes = (
            [None if index < len(cache.ring_stores) and axis == 1 else size for axis, size in enumerate(each.shape[1:])]
            for index, each in enumerate(cache.local)
        )
        return [read(f"{name}.{index}", cache.local[index], *leading, *shape) for index, shape in enumerate(shapes)]

    records, integers = json.loads(file.metadata()["rows"]), cache.page_table.entries
    _require(isinstance(records, list) and records, "it has no rows")
    numbers = {own for each in records for _, own in each["checkpoints"]}
    saved, local = {own: tuple(read_local(f"checkpoint.{own}")) for own in numbers}, read_local("local", len(records))
    rows = [_row_of(each, read(f"marks.{number}", integers, None), saved) for number, each in enumerate(records)]
    for number, row in enumerate(rows):
        _require(_is_consistent(row, cache, local), f"the record of row {number} does not fit it")
    table = read("table", integers, len(records), None)
    pages = _count_pages(table, rows)
    pools, parts = [], enumerate(pool_parts(cache.stores, cache.coding))
    places = [(store, which) for store, own in parts for which in range(len(own))]
    for index, (like, (store, which)) in enumerate(zip(cache.pools, places, strict=True)):
        stored = like.to(torch.float8_e4m3fn) if is_fp8 else like
        pools.append(read(f"pages.{index}", stored, pages, like.shape[1], PAGE, like.shape[3]))
        if is_fp8:
            scales, most = (
                _factors(file, f"scales.{store}", 2, like.shape[1])[which].to(like.device),
                torch.finfo(like.dtype).max,
            )
            pools[-1] = (pools[-1].float() * scales[:, None, None]).to(like.dtype).clamp_(-most, most)
    cache.hold(pools, PageTable(table, pages, True), rows, local)


def _row_of(record: dict[str, Any], token_keys: Tensor, saved: dict[int, tuple[Tensor, ...]]) -> Row:
    record = {"turn": 0} | record  # which version 3 added
    counts = *(record[name] for name in _COUNTS), *(length for length, _ in record["checkpoints"])
    _require(all(type(each) is int and abs(each) < 2**31 for each in counts), "a row's count is no whole number")
    _require(all(type(record[name]) is bool for name in _FLAGS), "a row's flag is neither true nor false")
    checkpoints = tuple(Checkpoint(length, saved[own]) for length, own in record["checkpoints"])
    return Row(token_keys, checkpoints=checkpoints, **{name: record[name] for name in (*_FLAGS, *_COUNTS)})


def _is_consistent(row: Row, cache: Cache, local: list[Tensor]) -> bool:
    length, stops = row.length, [each.length for each in row.checkpoints]
    can_rewind = not length or (not cache.states and all(length <= each.window for each in cache.stores if each.window))
    return (
        all(0 <= each <= length for each in (row.exact_count, row.media_end, *stops))
        and stops == sorted(set(stops) - {0})
        and min(row.regime, row.stem, row.turn, length + row.shift) >= 0
        and (row.media_end > 0 or row.shift == 0)
        and (can_rewind or not row.rewinds)
        and all(_rings_hold(cache, tensors, count) for count, tensors in (*row.checkpoints, (length, local)))
    )


def _rings_hold(cache: Cache, tensors: Sequence[Tensor], length: int) -> bool:
    """Whether each ring has its full size, or else that of a cache which holds all positions."""
    sizes = [(each.shape[-2], ring_size(store)) for each, store in zip(tensors, cache.ring_stores, strict=False)]
    capacity = min((size for size, full in sizes if size != full), default=None)
    if capacity is None:
        return True
    return max(length, 1) <= capacity == bucket(capacity) and all(size == min(capacity, full) for size, full in sizes)


def _count_pages(table: Tensor, rows: list[Row]) -> int:
    """The number of pages. Rows may share one only if it is whole, and they are alike up to its end."""
    owners: dict[int, tuple[int, int]] = {}  # the first row and place that name a page
    for number, (row, pages) in enumerate(zip(rows, table.tolist(), strict=True)):
        count, shared = max(math.ceil(row.length / PAGE), 1), dict[int, int]()
        _require(count <= len(pages) and not any(pages[count:]), f"row {number} does not fit its pages")
        for place, page in enumerate(pages[:count]):
            if (owner := owners.setdefault(page, (number, place))) != (number, place):
                _require(owner[1] == place, f"page {page} is named twice")
                shared[owner[0]] = (place + 1) * PAGE
        for other, end in shared.items():
            is_alike = row.length >= end and torch.equal(row.token_keys[:end], rows[other].token_keys[:end])
            _require(is_alike, f"rows {other} and {number} share a page, but differ")
    _require(sorted(owners) == list(range(len(owners))), "its pages are not numbered from 0 without a gap")
    return len(owners)


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
