import torch
from torch import Tensor

from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.addressing_reference import read
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.prefill.constants import GOLDEN


def slots_of(view: KVView, row: int, positions: Tensor) -> Tensor:
    page = view.keys.shape[2]
    return positions if view.pages is None else view.pages[row, positions // page].long() * page + positions % page


def read_slots(view: KVView, which: int, row: int, slots: Tensor) -> Tensor:
    """Keys or values [H, T, size], at slots [T] or [H, T]."""
    _, count, page, _ = view.keys.shape
    heads = torch.arange(count, device=slots.device)[:, None]
    return read(view, which, (row, heads, slots) if view.pages is None else (slots // page, heads, slots % page))


def logits_of(attention: Attention, queries: Tensor, keys: Tensor) -> Tensor:
    """The logits [H, G, Q, T] of queries [H, G, Q, D]."""
    logits = (queries.flatten(1, 2).to(keys.dtype) * attention.scale @ keys.mT).unflatten(1, queries.shape[1:3])
    return logits.div_(attention.cap).tanh_().mul_(attention.cap) if attention.cap else logits


def with_sinks(attention: Attention, log_sums: Tensor) -> Tensor:
    """The denominators' logarithms [H, G, Q, 1], with any sink logits."""
    sinks = attention.sink_logits
    return log_sums if sinks is None else log_sums.logaddexp(sinks.reshape(len(log_sums), -1, 1, 1).to(log_sums.dtype))


def hashed(position: Tensor, layer: int, member: Tensor | int) -> Tensor:
    return _mixed(_mixed(position) + layer * 1024 + member)


def golden(values: Tensor) -> Tensor:
    return values * GOLDEN % 2**32


def _mixed(value: Tensor) -> Tensor:
    for _ in range(2):
        value = golden(value)
        value = value ^ value >> 15
    return value
