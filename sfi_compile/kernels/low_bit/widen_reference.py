import torch
from torch import Tensor

from sfi_compile.kernels import low_bit
from sfi_compile.kernels.common.addressing_reference import address, write
from sfi_compile.kernels.common.step import Batch
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.low_bit.addressing_reference import decoded, edge_places, read_coded
from sfi_compile.kernels.low_bit.encode_reference import new_positions


def widen(view: KVView, new: KVView, wide: KVView, batch: Batch, longest: int, offsets: Tensor | None = None) -> None:
    """Writes whole rows of up to `longest` positions into `wide`, once `encode` has had the same `new` ones."""
    for row in batch.lengths.nonzero()[:, 0].tolist():
        span, pair = new_positions(new, batch, row, offsets)
        positions = torch.arange(span.stop, device=view.keys.device)
        write(wide, address(wide, row, positions[span.start :]), *pair)
        if span.start:
            earlier = positions[: span.start]
            write(wide, address(wide, row, earlier), *read_coded(view, batch, row, earlier))


def restore_edges(view: KVView, batch: Batch, has_sink: bool) -> None:
    """Fills the rows' edges from their codes, but for any `batch.queries` newest, and the sink if they have it."""
    for row, length in enumerate(batch.lengths.tolist()):
        positions = torch.arange(
            max(length - (0 if batch.queries is None else int(batch.queries[row])), 0), device="cpu"
        )
        is_lost = (positions >= length - view.keys.shape[2] + low_bit.SINK).masked_fill_(
            positions < low_bit.SINK, not has_sink
        )
        if len(positions := positions[is_lost].to(view.keys.device)):
            for edges, own in zip((view.keys, view.values), decoded(view, row, positions), strict=True):
                edges[int(batch.slots[row]), :, edge_places(view, positions)] = own.to(edges.dtype)
