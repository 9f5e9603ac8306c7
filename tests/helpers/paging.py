"""Paged caches, and a state that is driven by batches as a server would drive it."""

from dataclasses import replace

import torch
from kernel_rig import BOUNDARY, DEVICE, poison_scratch

from sfi_compile import Config
from sfi_compile.kernels import load_kernels
from sfi_compile.kernels.common.step import Batch, Shape
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.sampled import empty_sketch
from sfi_compile.runtime import boundaries
from sfi_compile.runtime.state import new_state

HEADS, GROUP, SIZE, CAPACITY = 2, 3, 24, 256
PAPER = {"preset": "paper", "sink": 3, "recent": 9, "selected": 70, "max_interval": 3, "min_interval": 1}
PAPER |= {"layout": "indexed"}
SAMPLED = {"sink": 3, "recent": 128, "selected": 8}


def integers(values):
    return torch.as_tensor(values, dtype=torch.int32, device=DEVICE)


def batch_of(slots, lengths, is_new, tokens=None, queries=None):
    tokens, queries = (None if each is None else integers(each) for each in (tokens, queries))
    return Batch(integers(slots), integers(lengths), tokens, integers(is_new), queries=queries)


def shape_of(slots, dtype=torch.float32, scratch=None):
    return Shape(1, slots, HEADS, GROUP, SIZE, SIZE, CAPACITY, scratch or slots * CAPACITY, dtype, DEVICE)


def state_of(flavour, shape, **options):
    table, counters = boundaries.table_from_ids((BOUNDARY,), DEVICE), torch.zeros(6, dtype=torch.int64, device=DEVICE)
    state = new_state(Config(**options), shape, counters, table, load_kernels(flavour))
    poison_scratch(state)
    return state


def with_sketch(view):
    return replace(view, sketch=empty_sketch(view.keys, view.keys.shape[2]))


def run_step(state, batch, attention):
    state.open(batch)
    output = state.attend(0, attention)
    state.close()
    return output


def paged(keys, values, lengths, page, shared=0):
    """The first `lengths` positions in shuffled pages, and NaN elsewhere. Rows share the pages of `shared` positions.

    K and V are interleaved in one pool, with positions before heads, as servers keep them.
    """
    rows, heads, capacity, size = keys.shape
    count = -(-capacity // page)
    table = torch.randperm(rows * count + 3)[3:].view(rows, count).to(DEVICE, torch.int32)
    table[:, : shared // page] = table[0, : shared // page].clone()
    pool = torch.full((rows * count + 3, 2, page, heads, size), torch.nan, dtype=keys.dtype, device=DEVICE)
    for row, length in enumerate(lengths):
        positions = torch.arange(length, device=DEVICE)
        both = torch.stack([keys[row, :, :length], values[row, :, :length]]).permute(2, 0, 1, 3)
        pool[table[row, positions // page], :, positions % page] = both
    return KVView(pool[:, 0].transpose(1, 2), pool[:, 1].transpose(1, 2), table)
