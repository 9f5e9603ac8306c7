"""Low-bit caches: raw views for the kernels, and models with planted outliers."""

from dataclasses import replace

import torch
from kernel_rig import DEVICE
from paging import integers

from sfi_compile.kernels import low_bit
from sfi_compile.kernels.common.step import Batch
from sfi_compile.kernels.common.view import KVView


def empty_view(keys, values, key_bits=6, page=None, balance=None, room=0):
    """A view for such K and V, full of NaN. With a `page`, its pages are shuffled."""
    rows, heads, capacity, size = keys.shape
    count = -(-capacity // (page or 128))
    layout = (rows * count + 2, heads, page) if page else (rows, heads, count * 128)
    forms = low_bit.code_parts(size, values.shape[3], key_bits, keys.dtype)
    parts = [torch.empty(*layout, width, dtype=dtype, device=DEVICE) for width, dtype in forms]
    for each in parts:
        each.view(torch.int8).fill_(-1)
    places = low_bit.SINK + low_bit.NEWEST + room
    edges = [each.new_full((rows, heads, places, each.shape[3]), torch.nan) for each in (keys, values)]
    view = low_bit.coded_view(
        parts, edges, torch.ones(heads, size, device=DEVICE) if balance is None else balance, key_bits
    )
    order = torch.randperm(rows * count + 2, generator=torch.Generator().manual_seed(0))
    return replace(view, pages=integers(order[2:].view(rows, count))) if page else view


def rows_of(lengths, counts=None, **others):
    """A batch whose slots are its rows in reverse."""
    queries = None if counts is None else integers(counts)
    return Batch(integers(range(len(lengths))[::-1]), integers(lengths), queries=queries, **others)


def stored(kernels, view, keys, values, lengths, starts=None):
    """Encodes each row from its start to its length."""
    starts = starts or [0] * len(lengths)
    counts = [length - start for length, start in zip(lengths, starts, strict=True)]
    kernels.encode(view, KVView(keys, values), rows_of(lengths, counts), max(counts), integers(starts))
    return view


def error_of(ours, exact):
    return ((ours.double() - exact.double()).norm() / exact.double().norm()).item()


def plant_outliers(model, factor, pairs=(-3, -9)):
    """Makes some channels of each key so many times larger, and the queries' smaller, which changes no logit."""
    for layer in model.model.layers:
        attention = layer.self_attn
        size = attention.head_dim
        factors = torch.ones(size, device=attention.k_proj.weight.device)
        factors.view(2, -1)[:, list(pairs)] = factor  # a rotary embedding mixes channel c with c + size / 2
        for name, own in (("k", factors), ("q", 1 / factors)):
            weight = getattr(attention, f"{name}_norm", getattr(attention, f"{name}_proj")).weight
            weight.view(-1, size, weight[0].numel()).mul_(own[:, None].to(weight.dtype))
    return model
