"""One layer's attention: each method's kernels beside every dense SDPA backend."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sfi_compile import Config
from sfi_compile.bench.timing import kernel_seconds
from sfi_compile.evaluation.results import format_table
from sfi_compile.instruments import Attention, Batch, KVView, empty_sketch, lone_state, most_read_whole

_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# Caches are visited in turn, so that a small subset is gone from L2 before it is read again.
CACHES = 8
_LEAST_CONTEXT = 512
# Each preset's first steps on a new row, and which of them are timed.
_STEPS: dict[str, list[str | None]] = {
    "dense": ["dense, SFI's kernel"],
    "default": ["default, making the sketch", "default"],
    "fast": [None, "fast"],
    "paper": ["paper, slow step with the Selector", "paper, fast step"],
}


class Layers:
    """Random queries and caches for several layers."""

    def __init__(
        self, shape: tuple[int, int, int], batch: int, context: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        query_heads, heads, head_size = shape
        self.query = torch.randn(batch, query_heads, 1, head_size, device=device, dtype=dtype)
        memory = torch.randn(CACHES, 2, batch, heads, context, head_size, device=device, dtype=dtype)
        self.views = [KVView(keys, values, sketch=empty_sketch(keys, context)) for keys, values in memory]

    def microseconds(self, work: Callable[[int, KVView], object], finish: Callable[[], None] = lambda: None) -> float:
        def every_layer() -> None:
            for layer, view in enumerate(self.views):
                work(layer, view)
            finish()

        return kernel_seconds(every_layer, self.query.device) / CACHES * 1e6


def measure(
    shape: tuple[int, int, int], batch: int, context: int, device: torch.device, dtype: torch.dtype
) -> dict[str, Any]:
    if context < _LEAST_CONTEXT:
        raise ValueError(f"Timing kernels needs a context of at least {_LEAST_CONTEXT}, not {context}.")
    torch.manual_seed(0)
    layers = Layers(shape, batch, context, device, dtype)
    times = time_dense(layers)
    baseline = min(times, key=times.__getitem__)
    for preset in _STEPS:
        if preset == "dense" or context > most_read_whole(Config(preset=preset)):
            times |= time_preset(layers, preset, context)
    return {
        "batch": batch,
        "context": context,
        **dict(zip(("query_heads", "kv_heads", "head_size"), shape, strict=True)),
        "baseline": baseline,
        "rows": [{"name": name, "microseconds": time} for name, time in times.items()],
    }


def time_dense(layers: Layers) -> dict[str, float]:
    # With no mask, a group's query heads can also pose as the query tokens of one head, which some backends prefer.
    folded = layers.query.view(*layers.views[0].keys.shape[:2], -1, layers.query.shape[-1])

    def time_with(query: Tensor) -> float:
        return layers.microseconds(
            lambda _, view: F.scaled_dot_product_attention(query, view.keys, view.values, enable_gqa=True)
        )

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


def time_preset(layers: Layers, preset: str, context: int) -> dict[str, float]:
    query, times = layers.query, dict[str, float]()
    state = lone_state(Config(preset=preset), CACHES, query, layers.views[0].keys.shape[1], context)
    slots = torch.arange(len(query), dtype=torch.int32, device=query.device)

    def attend(layer: int, view: KVView) -> None:
        state.attend(layer, Attention(query, view, query.shape[3] ** -0.5))

    for step, name in enumerate(_STEPS[preset]):
        state.open(Batch(slots, torch.full_like(slots, context), is_new=torch.full_like(slots, step == 0)))
        microseconds = layers.microseconds(attend, state.settle)
        times |= {name: microseconds} if name else {}
    return times


def table(result: dict[str, Any]) -> str:
    times = {row["name"]: row["microseconds"] for row in result["rows"]}
    rows = [(name, f"{time:.1f}", f"{times[result['baseline']] / time:.2f}×") for name, time in times.items()]
    title = "One layer: batch {batch} × {context} positions, {query_heads}/{kv_heads} heads of {head_size}"
    note = f"Speed-ups are over the fastest dense backend ({result['baseline']})."
    return "\n".join([title.format(**result), format_table([("", "µs", "speed-up"), *rows]), note])
