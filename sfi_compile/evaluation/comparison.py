"""A run of `sfi eval`: every policy on every trial, at an equal budget and at an equal share of bytes read."""

import bisect
from collections.abc import Collection, Iterator
from typing import Any

from sfi_compile import Config, report
from sfi_compile.evaluation import retention
from sfi_compile.evaluation.plan import Plan
from sfi_compile.evaluation.policies import DENSE, FP8, Policy, RoundedAttention, Window, is_custom, preset_config
from sfi_compile.evaluation.readers import reader_for
from sfi_compile.evaluation.results import SHARES
from sfi_compile.evaluation.scoring import Scorer
from sfi_compile.evaluation.tasks import Trial
from sfi_compile.instruments import budget_of

BASELINES = ("fp8", "paper", "window")


def sizes_of(config: Config) -> dict[str, int]:
    return {"sink": config.sink, "selected": config.selected, "recent": config.recent}


class Comparison:
    """The policies of a run, on a loaded model. `budgets` holds the options that the user named, for each budget."""

    def __init__(self, model: Any, plan: Plan, budgets: list[dict[str, Any]], baselines: Collection[str]) -> None:
        self._model = model
        self._plan = plan
        self._budgets = [options | {"tokenizer": plan.tokenizer} for options in budgets]
        self._baselines = baselines
        self._reader = reader_for(model, Config(**budgets[0]).compiler)

    def run(self, results: dict[str, Any], traces_retention: bool) -> Iterator[None]:
        """Adds to `results`, and yields after each trial."""
        for document in self._plan.all_documents(self._model):
            kept = 0
            for trial in document.trials:
                prompt = document.tokens + trial.question
                self._reader.prefill([prompt], self._plan.positions_needed + 1 - len(prompt), kept)
                kept = len(document.tokens) - 1  # a prefill needs something to feed
                results["trials"] += [{"seed": document.seed, **each} for each in self._compare(trial, len(prompt))]
                if traces_retention and trial.task == "prose" and "retention" not in results:
                    results["retention"] = retention.trace(self._reader, self._budgets[0], trial.reply[:-1])
                yield

    def _compare(self, trial: Trial, start: int) -> Iterator[dict[str, Any]]:
        """A record for dense and for FP8, and one for each other policy at each budget."""
        scorer = Scorer([trial], self._plan.tokenizer)

        def run(name: str, policy: Policy, budget: dict[str, int] | None = None) -> dict[str, Any]:
            with report() as counts, self._reader.steps(policy) as step:
                (record,) = scorer.score(step)
            shares = dict.fromkeys(SHARES, 1.0)
            if isinstance(policy, Window):
                shares = dict.fromkeys(SHARES, _window_share(policy.width, start, record["steps"])) | {"slow_share": 0}
            elif isinstance(policy, RoundedAttention):
                shares["bytes_read_share"] = 1 / self._model.dtype.itemsize
            elif policy is not None:
                if not counts.rewritten:
                    raise ValueError("SFI runs in none of this model's layers, so there is nothing to evaluate.")
                # The report covers the rewritten layers. Here a layer left dense counts as slow.
                rewritten = counts.rewritten / (counts.rewritten + len(counts.skipped))
                shares = {share: 1 - rewritten * (1 - getattr(counts, share)) for share in SHARES}
            return {"policy": name, "budget": budget, **shares, **record}

        yield run(DENSE, None)
        if "fp8" in self._baselines:
            yield run(FP8, RoundedAttention())
        for options in self._budgets:
            config = Config(**options)
            sizes = sizes_of(config)
            budget = budget_of(config)
            name = "custom" if is_custom(options) or config.preset in ("paper", DENSE) else config.preset
            yield (ours := run(name, config, sizes))
            if "paper" in self._baselines:
                yield (paper := run("paper", preset_config("paper", options | sizes), sizes))
                # The paper's schedule does not depend on its budget, so its fast steps alone make up the difference.
                extra = (ours["bytes_read_share"] - paper["bytes_read_share"]) / max(1 - paper["slow_share"], 1e-9)
                width = _width_for(_window_share(budget, start, paper["steps"]) + extra, start, paper["steps"])
                resized = options | {"selected": max(config.selected + width - budget, 0)}
                yield run("paper, equal read", preset_config("paper", resized), sizes)
            if "window" in self._baselines:
                yield run("window", Window(config.sink, budget), sizes)
                width = max(_width_for(ours["bytes_read_share"], start, ours["steps"]), config.sink + 1)
                yield run("window, equal read", Window(config.sink, width), sizes)


def _window_share(width: int, start: int, steps: int) -> float:
    """The KV read share of reading at most `width` positions at each step after `start` tokens."""
    lengths = range(start + 1, start + steps + 1)
    return sum(min(width, length) for length in lengths) / sum(lengths)


def _width_for(share: float, start: int, steps: int) -> int:
    """The inverse of `_window_share`."""
    return bisect.bisect_left(range(start + steps), share, key=lambda width: _window_share(width, start, steps))
