"""A cache's sketch of its keys: a `Sketch` for each store that a sampling layer reads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sfi_compile.decode.kv_cache.page_table import PAGE, Kept, PageTable
from sfi_compile.decode.kv_cache.rows import Row
from sfi_compile.kernels.common.view import Sketch
from sfi_compile.kernels.sampled import sketch_parts
from sfi_compile.models.probe.spec import Store


def new_sketch(store: Store, page_table: PageTable, balance: Tensor) -> Sketch:
    own, parts = _page_table_of(store, page_table), sketch_parts(store.key_size, store.dtype)
    codes, scales, centres = (
        torch.empty(own.shape(store.heads, size), dtype=dtype, device=balance.device) for size, dtype in parts
    )
    return Sketch(codes, scales, centres, balance)


def moved_sketches(
    sketches: dict[int, Sketch], stores: Sequence[Store], old: PageTable, new: PageTable, kept: Kept
) -> dict[int, Sketch]:
    """The sketches under the `new` page table. It empties `sketches` on the way, which frees their memory."""
    moved, copiers = {}, {}
    while sketches:
        number, sketch = sketches.popitem()
        if (store := stores[number]) not in copiers:
            copiers[store], _ = _page_table_of(store, old).copiers(_page_table_of(store, new), kept)
        moved[number] = new_sketch(store, new, sketch.balance)
        for source, target in zip(sketch.tensors, moved[number].tensors, strict=True):
            copiers[store](source, target)
    return moved


def unsketched_blocks(store: Store, page_table: PageTable, rows: Sequence[Row]) -> list[range]:
    """Each row's whole blocks that lack a sketch. A page that rows share is left to the first of them."""
    own, spans = _page_table_of(store, page_table), []
    is_taken = torch.zeros(own.pages, dtype=torch.bool, device="cpu")
    for row, table in zip(rows, own.entries, strict=True):
        pages = table[: row.length // PAGE]
        spans.append(range(max(row.sketched, int(is_taken[pages].cumprod(0).sum())), len(pages)))
        is_taken[pages] = True
    return spans


def _page_table_of(store: Store, page_table: PageTable) -> PageTable:
    """The store's own page table, since a window's rings are always side by side."""
    return PageTable.side_by_side(len(page_table.entries), page_table.capacity) if store.window else page_table
