"""The KV view: how one layer's K and V are addressed. Every kernel reaches them through `addressing.py`."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Sketch:
    """A 2-bit copy of K, in blocks as K is. It is indexed by logical position, so a paged row holds no padding.

    A page holds a multiple of 16 positions. `kernels/sampled/` says what the tensors hold.
    """

    codes: Tensor  # [blocks, H, P, bytes a key], int8
    scales: Tensor  # [blocks, H, P, 1], int16: the upper halves of float32 values
    centres: Tensor  # [blocks, H, P, elements a position], in the dtype that K is read in
    addresses: Tensor | None = None  # [3]: of those three, as in `KVView`
    hashes: Tensor | None = None  # [blocks, H, P, 1], int16: of each key as it was sketched, if others may edit K

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.codes, self.scales, self.centres


@dataclass(frozen=True)
class KVView:
    """K and V in blocks of P positions, with any strides. Without `pages`, block b holds all of the batch's row b."""

    keys: Tensor  # [blocks, H, P, D]
    values: Tensor  # [blocks, H, P, E]
    pages: Tensor | None = None  # [B, pages a row]: each row's blocks, in any order. Rows may share some.
    scales: Tensor | None = None  # [2, H], float32: what a head's stored keys, and its values, are multiplied by
    # [2], int64: where the data of `keys` and `values` is, aligned to 16 bytes. Kernels read this in place of the
    # tensors' own addresses, so one CUDA graph serves any cache of the same shape.
    addresses: Tensor | None = None
    sketch: Sketch | None = None
