"""One layer's attention: the SFI kernels against every dense SDPA backend."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sfi_compile.cli.bench.timing import kernel_seconds
from sfi_compile.cli.outputs import format_table
from sfi_compile.config import Config
from sfi_compile.runtime.counters import Counts
from sfi_compile.runtime.state import CacheState

_KEPT_SHARES = {"1.6%": 0.016, "6.3%": 0.063, "25%": 0.25}
_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# Caches are visited in turn, so that a small subset is gone from L2 before it is read again.
CACHES = 8
_LEAST_CONTEXT = 512


class Layers:
    """Random queries and caches for several layers."""

    def __init__(
        self, shape: tuple[int, int, int], batch: int, context: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        query_heads, heads, head_size = shape
        self.device, self.context = device, context
        self.query = torch.randn(batch, query_heads, 1, head_size, device=device, dtype=dtype)
        self.caches = torch.randn(CACHES, 2, batch, heads, context, head_size, device=device, dtype=dtype)

    def microseconds(self, work: Callable[[int, Tensor, Tensor], object]) -> float:
        def every_layer() -> None:
            for layer, (keys, values) in enumerate(self.caches):
                work(layer, keys, values)

        return kernel_seconds(every_layer, self.device) / CACHES * 1e6

    def state_after_slow_step(self, **options: Any) -> CacheState:
        """A state that has selected on all but the last position, and has opened the next step with every head fast."""
        counters = torch.zeros(len(Counts._fields), dtype=torch.int64, device=self.device)
        state = CacheState(Config(**options), CACHES, None, counters)
        earlier = self.caches[..., :-1, :]
        state.trigger(self.query, earlier[0, 0], None, None, earlier[-1, 0])
        for layer, (keys, values) in enumerate(earlier):
            state.attend(layer, self.query, keys, values, None, None)
            state.select(layer, keys, values)
        state.join(earlier[-1, 0])
        state.trigger(self.query, self.caches[0, 0], None, None, self.caches[-1, 0])
        assert not state.buffers.heads.slow.any()
        return state


def measure(
    shape: tuple[int, int, int], batch: int, context: int, device: torch.device, dtype: torch.dtype
) -> dict[str, Any]:
    if context < _LEAST_CONTEXT:
        raise ValueError(f"Timing kernels needs a context of at least {_LEAST_CONTEXT}, not {context}.")
    torch.manual_seed(0)
    layers = Layers(shape, batch, context, device, dtype)
    dense = time_dense(layers)
    baseline = min(dense, key=dense.__getitem__)
    times = dense | time_slow(layers)
    for layout in ("packed", "indexed"):
        for name, share in _KEPT_SHARES.items():
            times[f"fast, {layout}, {name} kept"] = time_fast(layers, share, layout)
    times |= time_selectors(layers)
    return {
        "batch": batch,
        "context": context,
        **dict(zip(("query_heads", "kv_heads", "head_size"), shape, strict=True)),
        "baseline": baseline,
        "rows": [{"name": name, "microseconds": time} for name, time in times.items()],
    }


def time_dense(layers: Layers) -> dict[str, float]:
    # With no mask, a group's query heads can also pose as the query tokens of one head, which some backends prefer.
    folded = layers.query.view(*layers.caches.shape[2:4], -1, layers.query.shape[-1])

    def time_with(query: Tensor) -> float:
        return layers.microseconds(lambda _, k, v: F.scaled_dot_product_attention(query, k, v, enable_gqa=True))

    times: dict[str, float] = {}
    for name, backend in _BACKENDS.items():
        supported = []
        for query in (layers.query, folded):
            with sdpa_kernel(backend), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                try:
                    supported.append(time_with(query))
                except RuntimeError:  # the backend does not take this device, dtype or shape
                    continue
        if supported:
            times[f"dense SDPA, {name}"] = min(supported)
    return times or {"dense SDPA, math": time_with(folded)}


def time_fast(layers: Layers, share: float, layout: str) -> float:
    kept = round(share * layers.context)
    recent = min(256, kept // 4)
    # The step's own position joins the recent ones.
    budget = {"sink": 4, "recent": recent - 1, "selected": kept - recent - 4}
    state = layers.state_after_slow_step(layout=layout, **budget)
    return layers.microseconds(lambda layer, keys, values: state.attend(layer, layers.query, keys, values, None, None))


def time_slow(layers: Layers) -> dict[str, float]:
    state = layers.state_after_slow_step()

    def attend(layer: int, keys: Tensor, values: Tensor) -> None:
        state.attend(layer, layers.query, keys, values, None, None)

    return _by_slow_heads("slow with logits out", layers, state, attend)


def time_selectors(layers: Layers) -> dict[str, float]:
    def time_preset(preset: str) -> dict[str, float]:
        state = layers.state_after_slow_step(preset=preset)
        # Back to the length that the scratch holds logits for.
        state.trigger(layers.query, layers.caches[0, 0, ..., :-1, :], None, None, layers.caches[-1, 0])
        state.buffers.rows.steps.fill_(1)  # a sequence's first step has less to do

        def select(layer: int, keys: Tensor, values: Tensor) -> None:
            state.select(layer, keys, values)
            state.second_stream.join()

        return _by_slow_heads(f"Selector, {preset} preset", layers, state, select)

    return time_preset("default") | time_preset("paper")


def _by_slow_heads(
    name: str, layers: Layers, state: CacheState, work: Callable[[int, Tensor, Tensor], None]
) -> dict[str, float]:
    flags, times = state.buffers.heads.slow.flatten(1), {}
    for label, count in (("all heads", flags.shape[1]), ("one head", 1), ("no head", 0)):
        flags.zero_()[:, :count] = 1
        times[f"{name}, {label}"] = layers.microseconds(work)
    return times


def table(result: dict[str, Any]) -> str:
    times = {row["name"]: row["microseconds"] for row in result["rows"]}
    rows = [("", "µs", "speed-up")]
    for name, time in times.items():
        does_a_layer = name.startswith(("dense", "fast")) or name == "slow with logits out, all heads"
        rows.append((name, f"{time:.1f}", f"{times[result['baseline']] / time:.2f}×" if does_a_layer else ""))
    title = "One layer: batch {batch} × {context} positions, {query_heads}/{kv_heads} heads of {head_size}"
    notes = [
        f"Speed-ups are over the fastest dense backend ({result['baseline']}).",
        "Fast and slow rows include the guard. In a slow row, the other heads take a fast step.",
    ]
    return "\n".join([title.format(**result), format_table(rows), *notes])
