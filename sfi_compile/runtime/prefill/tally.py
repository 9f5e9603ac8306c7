"""What prefill has read. The host counts what dense attention would, and the draw counts what it spares."""

import threading
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

_passes: Counter[tuple[str, str | None]] = Counter()
_products = 0
_spared: dict[torch.device, Tensor] = {}
_lock = threading.Lock()


class Tally(NamedTuple):
    passes: Counter[tuple[str, str | None]]  # by layer, and by its reason to stay dense
    products: int  # pairs of a query and a key, for each KV head
    spared: int  # of those

    def since(self, earlier: "Tally") -> "Tally":
        return Tally(self.passes - earlier.passes, self.products - earlier.products, self.spared - earlier.spared)


def count(layer: str, reason: str | None, products: int = 0) -> None:
    global _products
    with _lock:
        _passes[layer, reason] += 1
        _products += products


def spared_on(device: torch.device) -> Tensor:
    with _lock:
        if device not in _spared:
            with torch.inference_mode(False):
                _spared[device] = torch.zeros((), dtype=torch.int64, device=device)
        return _spared[device]


def snapshot() -> Tally:
    with _lock:
        passes, products, spared = _passes.copy(), _products, list(_spared.values())
    for each in spared:
        if each.is_cuda:
            torch.cuda.synchronize(each.device)
    return Tally(passes, products, sum(map(int, spared)))
