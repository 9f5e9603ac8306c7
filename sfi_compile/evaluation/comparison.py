"""Runs every policy on a trial, at an equal budget and at an equal share of bytes read."""

import bisect
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from torch import Tensor

from sfi_compile import Config
from sfi_compile.evaluation.fp8 import FP8
from sfi_compile.evaluation.readers import Readers, Reading, window_share
from sfi_compile.evaluation.scoring import Scorer
from sfi_compile.evaluation.tasks import Trial
from sfi_compile.instruments import budget_of

DENSE = "dense"
SHARES = ("slow_share", "kv_read_share", "bytes_read_share")
BASELINES = ("fp8", "paper", "window")


def sizes_of(config: Config) -> dict[str, int]:
    return {"sink": config.sink, "selected": config.selected, "recent": config.recent}


def name_of(config: Config) -> str:
    """The paper preset is always a baseline, so as the subject it is "custom"."""
    return config.preset if config.preset != "paper" and config == with_preset(config, config.preset) else "custom"


def runs_per_trial(budgets: int, baselines: Collection[str]) -> int:
    return 1 + ("fp8" in baselines) + budgets * (1 + 2 * ("paper" in baselines) + 2 * ("window" in baselines))


def with_preset(config: Config, preset: str) -> Config:
    """The preset's method at the budget of `config`, on the same graph."""
    kept = (*sizes_of(config), "tokenizer", "dense_layers", "compiler")
    return Config(preset=preset, **{name: getattr(config, name) for name in kept})


def compare(
    readers: Readers,
    trial: Trial,
    configs: Sequence[Config],
    baselines: Collection[str],
    tokenizer: Any,
    advance: Callable[[int], object],
) -> list[dict[str, Any]]:
    """A record for dense and for FP8, and one for each other policy at each budget. `advance` is told of steps."""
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
        shares = {name: getattr(reading, name) for name in SHARES}
        records.append({"task": trial.task, "policy": policy, "budget": budget, "steps": steps, **shares, **scores})
        return records[-1]

    run(DENSE, None, readers.uncompiled(expected))
    if "fp8" in baselines:
        run(FP8, None, readers.rounded())
    for config in configs:
        paper_config, budget = with_preset(config, "paper"), budget_of(config)
        ours = run(name_of(config), config, readers.sfi(config))
        if "paper" in baselines:
            paper = run("paper", config, readers.sfi(paper_config))
            # The paper's schedule does not depend on its budget, so its fast steps alone make up the difference.
            span = (readers.prompt_length, paper["steps"])
            extra = (ours["bytes_read_share"] - paper["bytes_read_share"]) / max(1 - paper["slow_share"], 1e-9)
            selected = max(config.selected + _width_for(window_share(budget, *span) + extra, *span) - budget, 0)
            run("paper, equal read", config, readers.sfi(replace(paper_config, selected=selected)))
        if "window" in baselines:
            run("window", config, readers.uncompiled(expected, config.sink, budget))
            width = max(_width_for(ours["bytes_read_share"], readers.prompt_length, ours["steps"]), config.sink + 1)
            run("window, equal read", config, readers.uncompiled(expected, config.sink, width))
    return records


def _width_for(share: float, start: int, steps: int) -> int:
    """The inverse of `window_share`."""
    return bisect.bisect_left(range(start + steps), share, key=lambda width: window_share(width, start, steps))
