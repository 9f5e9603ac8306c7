"""Sampled prefill: a few probes weigh a chunk's far keys, and the whole chunk attends to one sample of those.

docs/method.md defines it. Each launch takes some of one row's queries, whose own K and V are in the view already.
"""

from typing import NamedTuple

from torch import Tensor

from sfi_compile.kernels.common.step import round_up
from sfi_compile.kernels.prefill import constants


class Chunks(NamedTuple):
    """Consecutive queries of one row, in chunks. The first few chunks are sampled, and the others are dense."""

    row: int  # of the view
    start: int  # the first query's position
    width: int  # queries
    sampled: int  # chunks
    layer: int  # for the hashes, so that layers err apart

    @property
    def total(self) -> int:
        return -(-self.width // constants.CHUNK)

    def queries(self, chunk: int) -> range:
        return range(chunk * constants.CHUNK, min((chunk + 1) * constants.CHUNK, self.width))

    def far(self, chunk: int) -> int:
        """The position at which a chunk's near keys begin."""
        return max(self.start + chunk * constants.CHUNK - constants.NEAR, 0) if chunk < self.sampled else 0

    @property
    def room(self) -> int:
        """The length of a line that holds any chunk's far keys, and a tile of padding."""
        return round_up(self.far(self.sampled - 1), constants.PADDING) + constants.PADDING


class Sample(NamedTuple):
    """The far keys of each KV head and sampled chunk. A line's draws are padded to a whole tile, with no weight."""

    slots: Tensor  # [H, sampled, room], int32: a position, or in pages its block times their size, plus its offset
    log_weights: Tensor  # the same in float32, to base 2
    counts: Tensor  # [H, sampled], int32
