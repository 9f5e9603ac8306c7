"""A cache's rows and tensors as a file holds them. Reading checks every size and index, since a kernel would not."""

import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sfi_compile.decode.kv_cache.cache import Cache, ring_size
from sfi_compile.decode.kv_cache.page_table import PAGE, PageTable, bucket
from sfi_compile.decode.kv_cache.rows import Checkpoint, Row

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
    tensors |= {f"scales.{index}": each.cpu() for index, each in enumerate(cache.scales or ())}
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


def fill_from(file: Any, cache: Cache) -> None:
    """Fills a new cache. Damage raises whichever built-in error it leads to."""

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
    for index, scales in enumerate(cache.scales or ()):
        scales.copy_(read(f"scales.{index}", scales, *scales.shape))
        _require((scales.isfinite() & (scales > 0)).all(), f"scales.{index} is not finite and above 0")
    numbers = {own for each in records for _, own in each["checkpoints"]}
    saved, local = {own: tuple(read_local(f"checkpoint.{own}")) for own in numbers}, read_local("local", len(records))
    rows = [_row_of(each, read(f"marks.{number}", integers, None), saved) for number, each in enumerate(records)]
    for number, row in enumerate(rows):
        _require(_is_consistent(row, cache, local), f"the record of row {number} does not fit it")
    table = read("table", integers, len(records), None)
    pages = _count_pages(table, rows)
    pools = [
        read(f"pages.{index}", each, pages, each.shape[1], PAGE, each.shape[3])
        for index, each in enumerate(cache.pools)
    ]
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
