"""Runs every policy on a trial, at an equal budget and at an equal KV read share."""

import bisect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from torch import Tensor

from sfi_compile import Config
from sfi_compile.evaluation.readers import Readers, Reading, window_share
from sfi_compile.evaluation.scoring import Scorer
from sfi_compile.evaluation.tasks import Trial
from sfi_compile.instruments import budget_of

DENSE = "dense"
POLICIES_PER_BUDGET = 5


def sizes_of(config: Config) -> dict[str, int]:
    return {"sink": config.sink, "selected": config.selected, "recent": config.recent}


def name_of(config: Config) -> str:
    return "default" if config == with_preset(config, "default") else "custom"


def with_preset(config: Config, preset: str) -> Config:
    """The preset's method at the budget of `config`, on the same graph."""
    kept = (*sizes_of(config), "tokenizer", "dense_layers", "compiler")
    return Config(preset=preset, **{name: getattr(config, name) for name in kept})


def compare(
    readers: Readers, trial: Trial, configs: Sequence[Config], tokenizer: Any, advance: Callable[[int], object]
) -> list[dict[str, Any]]:
    """One record for dense, and one for each policy at the budget of each config. `advance` is told of steps."""
    readers.ask(trial.question)
    scorer, records = Scorer(trial, tokenizer), []
    expected = trial.reply[:-1]

    def run(policy: str, config: Config | None, reader: AbstractContextManager[Reading]) -> dict[str, Any]:
        steps = 0

        def step(token: int) -> Tensor:
            nonlocal steps
            steps += 1
            advance(steps <= len(expected))
            return reading.step(token)

        with reader as reading:
            scores = scorer.score(step)
        advance(max(len(expected) - steps, 0))
        budget = config and sizes_of(config)
        shares = {"slow_share": reading.slow_share, "kv_read_share": reading.kv_read_share}
        records.append({"task": trial.task, "policy": policy, "budget": budget, "steps": steps, **shares, **scores})
        return records[-1]

    run(DENSE, None, readers.uncompiled(expected))
    for config in configs:
        paper_config, budget = with_preset(config, "paper"), budget_of(config)
        ours = run(name_of(config), config, readers.sfi(config))
        paper = run("paper", config, readers.sfi(paper_config))
        run("window", config, readers.uncompiled(expected, config.sink, budget))

        # The paper's schedule does not depend on its budget, so its fast steps alone make up the difference.
        span = (readers.prompt_length, paper["steps"])
        extra = (ours["kv_read_share"] - paper["kv_read_share"]) / max(1 - paper["slow_share"], 1e-9)
        selected = max(config.selected + _width_for(window_share(budget, *span) + extra, *span) - budget, 0)
        run("paper, equal read", config, readers.sfi(replace(paper_config, selected=selected)))
        width = max(_width_for(ours["kv_read_share"], readers.prompt_length, ours["steps"]), config.sink + 1)
        run("window, equal read", config, readers.uncompiled(expected, config.sink, width))
    return records


def _width_for(share: float, start: int, steps: int) -> int:
    """The inverse of `window_share`."""
    return bisect.bisect_left(range(start + steps), share, key=lambda width: window_share(width, start, steps))
