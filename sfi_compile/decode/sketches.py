"""A cache's sketch of its keys: a `Sketch` for each store that a sampling layer reads."""

from collections.abc import Sequence

import torch

from sfi_compile.decode.layout import PAGE, Layout
from sfi_compile.decode.rows import Row
from sfi_compile.kernels.common.view import Sketch
from sfi_compile.kernels.sampled import sketch_parts
from sfi_compile.models.anatomy import Store


def new_sketch(store: Store, layout: Layout, device: torch.device) -> Sketch:
    own, parts = _layout_of(store, layout), sketch_parts(store.key_size, store.dtype)
    codes, scales, centres = (
        torch.empty(own.shape(store.heads, size), dtype=dtype, device=device) for size, dtype in parts
    )
    return Sketch(codes, scales, centres)


def moved_sketches(
    sketches: dict[int, Sketch], stores: Sequence[Store], old: Layout, new: Layout, kept: list[tuple[int, int]]
) -> dict[int, Sketch]:
    """The same in the `new` layout. It empties `sketches` on the way, which frees their memory."""
    moved, copiers = {}, {}
    while sketches:
        number, sketch = sketches.popitem()
        if (store := stores[number]) not in copiers:
            before, after = _layout_of(store, old), _layout_of(store, new)
            sources, targets = before.moved_pages(after, kept)
            copiers[store] = before.copier(sources, after, targets)
        moved[number] = new_sketch(store, new, sketch.codes.device)
        for source, target in zip(sketch.tensors, moved[number].tensors, strict=True):
            copiers[store](source, target)
    return moved


def unsketched_blocks(store: Store, layout: Layout, rows: Sequence[Row]) -> list[range]:
    """Each row's whole blocks that lack a sketch. A page that rows share is left to the first of them."""
    own, spans = _layout_of(store, layout), []
    is_taken = torch.zeros(own.pages, dtype=torch.bool, device="cpu")
    for row, table in zip(rows, own.table, strict=True):
        pages = table[: len(row.marks) // PAGE]
        spans.append(range(max(row.sketched, int(is_taken[pages].cumprod(0).sum())), len(pages)))
        is_taken[pages] = True
    return spans


def _layout_of(store: Store, layout: Layout) -> Layout:
    """A window's rings are always side by side."""
    return Layout.side_by_side(len(layout.table), layout.capacity) if store.window else layout
