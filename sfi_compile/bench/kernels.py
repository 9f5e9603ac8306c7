"""One layer's attention: the SFI kernels against every dense SDPA backend."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sfi_compile import Config
from sfi_compile.bench.timing import kernel_seconds
from sfi_compile.evaluation.results import format_table
from sfi_compile.instruments import Attention, Batch, KVView, State, lone_state, most_read_whole

_KEPT_SHARES = {"1.6%": 0.016, "6.3%": 0.063, "25%": 0.25}
_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# Caches are visited in turn, so that a small subset is gone from L2 before it is read again.
CACHES = 8
_LEAST_CONTEXT = 512
_PAGE = 16  # positions


class Layers:
    """Random queries and caches for several layers."""

    def __init__(
        self, shape: tuple[int, int, int], batch: int, context: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        query_heads, heads, head_size = shape
        self.device, self.context = device, context
        self.query = torch.randn(batch, query_heads, 1, head_size, device=device, dtype=dtype)
        pages = -(-context // _PAGE)
        memory = torch.randn(CACHES, 2, batch, heads, pages * _PAGE, head_size, device=device, dtype=dtype)
        self.contiguous = [KVView(keys, values) for keys, values in memory[..., :context, :]]
        table = torch.randperm(batch * pages, dtype=torch.int32, device=device).view(batch, pages)
        self.paged = [
            KVView(keys, values, table) for keys, values in memory.view(CACHES, 2, -1, heads, _PAGE, head_size)
        ]

    def microseconds(self, work: Callable[[int, KVView], object], paged: bool = False) -> float:
        def every_layer() -> None:
            for layer, view in enumerate(self.paged if paged else self.contiguous):
                work(layer, view)

        return kernel_seconds(every_layer, self.device) / CACHES * 1e6

    def attention(self, view: KVView) -> Attention:
        return Attention(self.query, view, self.query.shape[3] ** -0.5)

    def state_after_slow_step(self, preset: str = "classic", **options: Any) -> State:
        """A state that has selected on all but the last position, and has opened the next step with every head fast."""
        config = Config(preset=preset, **options)
        state = lone_state(config, CACHES, self.query, self.contiguous[0].keys.shape[1], self.context)
        slots = torch.arange(len(self.query), dtype=torch.int32, device=self.device)
        state.open(Batch(slots, torch.full_like(slots, self.context - 1), None, torch.ones_like(slots)))
        for layer, view in enumerate(self.contiguous):
            state.attend(layer, self.attention(view))
        state.close()
        state.open(Batch(slots, torch.full_like(slots, self.context), None, torch.zeros_like(slots)))
        assert not state.step.slow.any()
        return state

    def time_attention(self, state: State, paged: bool = False) -> float:
        """With the guard, and without the Selector."""

        def attend(layer: int, view: KVView) -> None:
            state.kernels.prepare(self.attention(view), step := state.layer_step(layer))
            state.kernels.attend(self.attention(view), step, state.evidence[layer % len(state.evidence)])

        return self.microseconds(attend, paged)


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
    times |= time_selectors(layers) | time_sampled(layers, "default") | time_sampled(layers, "fast")
    return {
        "batch": batch,
        "context": context,
        **dict(zip(("query_heads", "kv_heads", "head_size"), shape, strict=True)),
        "baseline": baseline,
        "rows": [{"name": name, "microseconds": time} for name, time in times.items()],
    }


def time_dense(layers: Layers) -> dict[str, float]:
    # With no mask, a group's query heads can also pose as the query tokens of one head, which some backends prefer.
    folded = layers.query.view(*layers.contiguous[0].keys.shape[:2], -1, layers.query.shape[-1])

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


def time_fast(layers: Layers, share: float, layout: str) -> float:
    kept = round(share * layers.context)
    recent = min(256, kept // 4)
    # The step's own position joins the recent ones.
    budget: dict[str, Any] = {"sink": 4, "recent": recent - 1, "selected": kept - recent - 4}
    return layers.time_attention(layers.state_after_slow_step(layout=layout, **budget))


def time_slow(layers: Layers) -> dict[str, float]:
    state = layers.state_after_slow_step()
    contiguous = _by_slow_heads("slow with logits out", state, lambda: layers.time_attention(state))
    return contiguous | _by_slow_heads(
        f"the same on shuffled pages of {_PAGE}", state, lambda: layers.time_attention(state, True)
    )


def time_sampled(layers: Layers, preset: str) -> dict[str, float]:
    (rows, heads), config = layers.contiguous[0].keys.shape[:2], Config(preset=preset)
    if layers.context <= most_read_whole(config):
        return {}
    state = lone_state(config, CACHES, layers.query, heads, layers.context)
    sketches, times = [state.new_sketch(rows, layers.context) for _ in range(CACHES)], {}
    slots = torch.arange(rows, dtype=torch.int32, device=layers.device)

    def attend(layer: int, view: KVView) -> None:
        state.attend(layer, layers.attention(replace(view, sketch=sketches[layer])))

    # A row's first step reads everything, and its second makes the sketch.
    for is_new, name in ((1, None), (0, f"making the sketch, {preset} preset"), (0, f"sampled, {preset} preset")):
        state.open(Batch(slots, torch.full_like(slots, layers.context), None, torch.full_like(slots, is_new)))
        if name is not None:
            times[name] = layers.microseconds(attend)
        state.close()
    return times


def time_selectors(layers: Layers) -> dict[str, float]:
    def time_preset(preset: str) -> dict[str, float]:
        state = layers.state_after_slow_step(preset=preset)
        state.step.batch.lengths.sub_(1)  # back to the length that the scratch holds logits for

        def select(layer: int, view: KVView) -> None:
            state.select(view, state.layer_step(layer), state.evidence[layer % len(state.evidence)])

        return _by_slow_heads(f"Selector, {preset} preset", state, lambda: layers.microseconds(select))

    return time_preset("classic") | time_preset("paper")


def _by_slow_heads(name: str, state: State, time: Callable[[], float]) -> dict[str, float]:
    flags, times = state.step.slow.flatten(1), {}
    for label, count in (("all heads", flags.shape[1]), ("one head", 1), ("no head", 0)):
        flags.zero_()[:, :count] = 1
        times[f"{name}, {label}"] = time()
    return times


def table(result: dict[str, Any]) -> str:
    times = {row["name"]: row["microseconds"] for row in result["rows"]}
    rows = [("", "µs", "speed-up")]
    for name, time in times.items():
        does_a_layer = name.startswith(("dense", "fast", "sampled")) or (
            name.endswith("all heads") and not name.startswith("Selector")
        )
        rows.append((name, f"{time:.1f}", f"{times[result['baseline']] / time:.2f}×" if does_a_layer else ""))
    title = "One layer: batch {batch} × {context} positions, {query_heads}/{kv_heads} heads of {head_size}"
    notes = [
        f"Speed-ups are over the fastest dense backend ({result['baseline']}).",
        "Fast and slow rows include the guard. In a slow row, the other heads take a fast step.",
        "A sampled row is a whole step: scan, draw and attention. Making the sketch includes one.",
    ]
    return "\n".join([title.format(**result), format_table(rows), *notes])
