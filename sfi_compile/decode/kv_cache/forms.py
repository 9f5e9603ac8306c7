"""Which tensors a cache has for a model's stores and recurrent states."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sfi_compile.kernels import low_bit, why_unfit
from sfi_compile.kernels.common.step import round_up
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.features.recurrent import states_in
from sfi_compile.models.probe.spec import Store

RING_ROOM = 16  # positions beyond its window, for a draft
Form = tuple[tuple[int, ...], torch.dtype]  # a tensor's shape and dtype


class Coding(NamedTuple):
    """What makes a cache a low-bit one."""

    dtype: str
    balances: dict[int, Tensor]  # of the stores that it holds as codes

    @property
    def key_bits(self) -> int:
        return low_bit.KEY_BITS[self.dtype]


def codable_stores(decoder: Decoder) -> list[int]:
    def is_codable(store: Store) -> bool:
        widest = max(store.key_size, store.value_size)
        is_plain = not (store.window or store.is_latent or why_unfit(store.dtype, widest, decoder.device))
        return is_plain and widest <= low_bit.WIDEST_HEAD

    return [number for number, store in enumerate(decoder.spec.stores) if is_codable(store)]


def pool_parts(stores: Sequence[Store], coding: Coding | None) -> list[list[tuple[int, torch.dtype]]]:
    """For each store, a position's elements in each of its tensors that the page table lays out."""
    return [
        low_bit.code_parts(store.key_size, store.value_size, coding.key_bits, store.dtype)
        if coding and number in coding.balances
        else [(size, store.dtype) for size in sizes_of(store) if not store.window]
        for number, store in enumerate(stores)
    ]


def row_forms(stores: Sequence[Store], coding: Coding | None, capacity: int) -> list[Form]:
    """One row's rings, in which position p is at p % size, and then its edges."""
    rings = [(store, min(capacity, ring_size(store))) for store in stores if store.window]
    edges = [(stores[number], low_bit.SINK + low_bit.NEWEST) for number in sorted(coding.balances if coding else ())]
    return [((store.heads, length, size), store.dtype) for store, length in rings + edges for size in sizes_of(store)]


def state_forms(decoder: Decoder) -> list[Form]:
    """One row's recurrent states."""
    return [(tuple(each.shape[1:]), each.dtype) for each in states_in(decoder.spec.cache_layers).values()]


def ring_size(store: Store) -> int:
    """Room for a window and a draft, in a cache that is long enough."""
    return round_up((store.window or 0) + RING_ROOM, 16)


def sizes_of(store: Store) -> tuple[int, ...]:
    return (store.key_size,) if store.is_latent else (store.key_size, store.value_size)
