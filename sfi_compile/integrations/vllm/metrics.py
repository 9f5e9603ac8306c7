"""SFI's part of /metrics. A worker keeps the totals, and the API server fetches them."""

from typing import Any

from sfi_compile.integrations.vllm.layers import Layers
from sfi_compile.integrations.vllm.requests import PHASES, Requests
from sfi_compile.integrations.vllm.steps import Steps


def totals_of(requests: Requests, layers: Layers | None, steps: Steps | None) -> dict[str, int]:
    """By each counter's name and labels, with spaces between."""
    totals = {f"dense_requests {phase} {reason}": count for (phase, reason), count in requests.dense.items()}
    for phase, source in zip(PHASES, (layers.prefills if layers else None, steps), strict=True):
        totals[f"reads {phase}"], totals[f"dense_reads {phase}"] = source.reads if source else (0, 0)
    return totals


class Metrics:
    """A process can have only one."""

    def __init__(self) -> None:
        import prometheus_client as prometheus

        labels = ["model_name", "engine", "phase"]
        texts = {
            "reads": "What attention has read, in the unit of sfi:dense_reads.",
            "dense_reads": "What dense attention would have read: positions in decoding, and products in prefill.",
        }
        self._counters: dict[str, Any] = {
            name: prometheus.Counter(f"sfi:{name}", text, labels) for name, text in texts.items()
        }
        text = "Finished requests whose phase sampled nothing."
        self._counters["dense_requests"] = prometheus.Counter("sfi:dense_requests", text, [*labels, "reason"])
        text = "sfi:reads over sfi:dense_reads, in the last interval that had any."
        self._shares = prometheus.Gauge("sfi:read_share", text, labels, multiprocess_mode="mostrecent")

    def add(self, model: str, engine: int, growth: dict[str, int]) -> None:
        for key, count in growth.items():
            name, *labels = key.split()
            self._counters[name].labels(model, engine, *labels).inc(count)
        for phase in PHASES:
            if dense := growth[f"dense_reads {phase}"]:
                self._shares.labels(model, engine, phase).set(growth[f"reads {phase}"] / dense)
