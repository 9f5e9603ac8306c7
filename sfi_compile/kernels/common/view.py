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
    balance: Tensor  # [1, H, D], float32. With `hashes` it is [B, H, D], and each row's is found with its first block.
    addresses: Tensor | None = None  # of the first three, and then of any `Codes`' two, as in `KVView`
    hashes: Tensor | None = None  # [blocks, H, P, 1], int16: of each key as it was sketched, if others may edit K

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.codes, self.scales, self.centres


@dataclass(frozen=True)
class Codes:
    """What a low-bit cache holds beside its sketch, in the same blocks. `kernels/low_bit/` has the format."""

    lines: Tensor  # [blocks, H, P, bytes], int8
    scales: Tensor  # [blocks, H, P, 1], int32: the key's bfloat16 scale in the lower half, and the value's in the upper
    key_bits: int


@dataclass(frozen=True)
class KVView:
    """K and V in blocks of P positions, with any strides. Without `pages`, block b holds all of the batch's row b.

    With `codes`, the blocks are theirs and the sketch's, and `keys` and `values` hold only each slot's edges.
    """

    keys: Tensor  # [blocks, H, P, D]
    values: Tensor  # [blocks, H, P, E]
    pages: Tensor | None = None  # [B, pages a row]: each row's blocks, in any order. Rows may share some.
    scales: Tensor | None = None  # [2, H], float32: what a head's stored keys, and its values, are multiplied by
    # [2], int64: where the data of `keys` and `values` is, aligned to 16 bytes. Kernels read this in place of the
    # tensors' own addresses, so one CUDA graph serves any cache of the same shape.
    addresses: Tensor | None = None
    sketch: Sketch | None = None
    codes: Codes | None = None

    @property
    def page(self) -> int:
        """P."""
        return (self.keys if self.codes is None else self.codes.lines).shape[2]
