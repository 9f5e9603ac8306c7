"""SFI in the process that has vLLM's scheduler, and what that asks of the workers."""

from collections import Counter
from typing import Any

from sfi_compile.integrations.vllm import config_of, origins
from sfi_compile.integrations.vllm.backend import impl_in, layers_in
from sfi_compile.integrations.vllm.drafts import Costs, Planner
from sfi_compile.integrations.vllm.layers import position_bytes
from sfi_compile.integrations.vllm.metrics import totals_of
from sfi_compile.integrations.vllm.pages import sketch_bytes
from sfi_compile.integrations.vllm.private import Engine, runner, scheduler


def attach(core: Any) -> None:
    """For an engine whose workers are ready."""
    engine, ask = Engine(core.vllm_config), core.collective_rpc
    config, seen = config_of(engine.options), Counter[str]()

    def growth() -> dict[str, int]:
        own = {key: max(total - seen[key], 0) for key, total in ask(_totals)[0].items()}
        seen.update(own)
        return own

    growth()  # vLLM's warm-up
    core.sfi_growth = growth
    scheduler.keep_apart(core, origins.Origins(ask(_format), config, engine.is_exact, bool(engine.connectors)))
    if engine.is_exact:
        scheduler.plan_drafts(core, Planner(config, ask(_costs)[0], [width - 1 for width in engine.step_widths]))


def _totals(worker: Any) -> dict[str, int]:
    impl = impl_in(worker.vllm_config)
    return totals_of(runner.requests_of(worker.model_runner), impl and impl.layers, impl and impl.steps)


def _format(worker: Any) -> str:
    return origins.format_of(Engine(worker.vllm_config), layers_in(worker.vllm_config))


def _costs(worker: Any) -> Costs:
    sampled = layers.rewritten if (layers := layers_in(worker.vllm_config)) else []
    dense = [each for each in Engine(worker.vllm_config).layers if each not in sampled and not each.slides]
    weights = sum(each.nbytes for each in worker.get_model().parameters())
    sketch = sum(each.heads_and_size[0] * sketch_bytes(each.heads_and_size[1], each.dtypes[0]) for each in sampled)
    return Costs(weights, sum(map(position_bytes, sampled)), sketch, sum(map(position_bytes, dense)))
