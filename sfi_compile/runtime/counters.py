"""Counters that kernels add to on the device, so that counting costs no synchronisation and sees graph replays."""

import threading
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

Skipped = tuple[tuple[str, str], ...]


class Counts(NamedTuple):
    """The layout of a counter tensor."""

    steps: int
    head_steps: int
    slow_head_steps: int
    positions_read: int
    dense_positions: int
    sketch_read: int = 0  # its bytes, over those of a position's K and V
    # Those of drafts, which the host adds. A round counts once for each row that is still running.
    rounds: int = 0
    round_tokens: int = 0
    drafted: int = 0
    accepted: int = 0


class Coverage(NamedTuple):
    """Whose steps a counter tensor counts."""

    method: str
    layers: tuple[str, ...]  # that ran it
    skipped: Skipped


_Key = tuple[torch.device, Coverage]
Snapshot = dict[_Key, list[int]]

# Never freed: a captured graph may write to a counter at any time, and a report may outlive every cache.
_counters: dict[_Key, Tensor] = {}
_lock = threading.Lock()


def counters_for(device: torch.device, coverage: Coverage) -> Tensor:
    with _lock:
        if (device, coverage) not in _counters:
            with torch.inference_mode(False):
                _counters[device, coverage] = torch.zeros(len(Counts._fields), dtype=torch.int64, device=device)
        return _counters[device, coverage]


def by_reason(skipped: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Each reason once, after its layers in short."""
    layers: dict[str, list[str]] = {}
    for name, reason in skipped:
        layers.setdefault(reason, []).append(name)
    return [(f"{first} and {len(rest)} more" if rest else first, reason) for reason, (first, *rest) in layers.items()]


def count_dense_step(skipped: Skipped) -> None:
    """Counts a step of a graph with nothing rewritten, where no kernel of ours could count."""
    counters_for(torch.device("cpu"), Coverage("dense", (), skipped))[0] += 1


def add(counters: Tensor, counts: list[int]) -> None:
    """Adds from the host, to counters on the CPU."""
    with _lock:
        counters += torch.tensor(counts, device="cpu")


def snapshot() -> Snapshot:
    with _lock:
        counters = dict(_counters)
    for device in {device for device, _ in counters if device.type == "cuda"}:
        torch.cuda.synchronize(device)
    return {key: tensor.tolist() for key, tensor in counters.items()}


def between(start: Snapshot, end: Snapshot) -> list[tuple[Coverage, Counts]]:
    activities = []
    for key, after in end.items():
        before = start.get(key, [0] * len(after))
        counts = Counts(*(now - then for now, then in zip(after, before, strict=True)))
        if counts.steps or counts.rounds:
            activities.append((key[1], counts))
    return activities
