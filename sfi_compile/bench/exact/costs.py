"""What each part of a round costs, on random weights, and what the whole loop then does."""

import gc
import itertools
from dataclasses import replace
from typing import Any

import torch

from sfi_compile import Config
from sfi_compile.bench.exact.runs import DRAFTED, Prompted, median_milliseconds
from sfi_compile.bench.models import ModelSource
from sfi_compile.bench.sizes import Size
from sfi_compile.bench.sweep import TUNED_DENSE
from sfi_compile.bench.timing import progress
from sfi_compile.bench.workload import Workload
from sfi_compile.evaluation.results import format_table
from sfi_compile.instruments import DRAFT, MOST_QUERIES, SELECT, WIDTHS, OwnLoop, budget_of

VERIFY, LONGEST, HOST = f"verify {DRAFTED + 1}", f"verify {MOST_QUERIES}", "host"
_ROUNDS = 10


def kept_share(config: Config, context: int) -> float:
    return min(budget_of(config) / context, 1)


def measure(source: ModelSource, model: Any, text: str, size: Size, config: Config, new_tokens: int) -> dict[str, Any]:
    progress(f"exact mode at {size}")
    # The last size's cache, and its blocks: split up for this one, they could leave too little for a cache that fits.
    gc.collect()
    torch.cuda.empty_cache()
    # Enough for the timed rounds to outgrow the budget, or the loop would keep no evidence.
    room = max(new_tokens, (_ROUNDS + 3) * MOST_QUERIES, budget_of(config) + 1 - size.context)
    workload = Workload(source, model, text, size.batch, size.context, size.context + room)
    prompted = Prompted(OwnLoop(model, size.batch), config)
    prompted.loop.adopt(workload.tokens[:, : size.context].cpu(), workload.cache)
    dense = prompted.dense_steps()
    times = {TUNED_DENSE: min(dense.values()), **_time_parts(prompted, room)}
    exact = prompted.exact(new_tokens)
    return {
        "batch": size.batch,
        "context": size.context,
        "kept_share": kept_share(config, size.context),
        "milliseconds": times,
        "loop": {**exact, "tuned_dense_milliseconds": prompted.dense(new_tokens, dense[True] < dense[False])},
    }


def _time_parts(prompted: Prompted, room: int) -> dict[str, float]:
    prompted = replace(prompted, config=replace(prompted.config, max_interval=MOST_QUERIES))
    for width in WIDTHS[:2]:  # so that the whole loop's time holds no compiling
        prompted.with_fixed_drafts(room, width, 1)
    longest = median_milliseconds(prompted.with_fixed_drafts(room, MOST_QUERIES, _ROUNDS).seconds[MOST_QUERIES])
    loop = prompted.with_fixed_drafts(room, DRAFTED + 1, _ROUNDS)
    draft, select, verify = (median_milliseconds(loop.seconds[part]) for part in (DRAFT, SELECT, DRAFTED + 1))
    whole = median_milliseconds(end - start for start, end in itertools.pairwise(loop.round_ends))
    host = max(whole - DRAFTED * draft - select - verify, 0)
    return {DRAFT: draft, SELECT: select, VERIFY: verify, LONGEST: longest, HOST: host}


def table(result: dict[str, Any]) -> str:
    parts = (TUNED_DENSE, DRAFT, VERIFY, SELECT, LONGEST, HOST)
    costs = [["batch × context", *parts, f"{VERIFY} and select ÷ tuned dense"]]
    whole = [["batch × context", "exact", TUNED_DENSE, "speed-up", "acceptance", "tokens a round", "slow share"]]
    for row in result["costs"]:
        label, times, loop = str(Size(row["batch"], row["context"])), row["milliseconds"], row["loop"]
        ratio = (times[VERIFY] + times[SELECT]) / times[TUNED_DENSE]
        costs.append([label, *(f"{times[part]:.2f}" for part in parts), f"{ratio:.2f}"])
        whole.append([label, *loop_cells([loop])])
    return (
        f"Milliseconds for each part of a round, sampling included (random weights)\n{format_table(costs)}\n\n"
        f"Milliseconds a token over {result['new_tokens']} new ones. Acceptance on random weights "
        f"says nothing of a real model's.\n{format_table(whole)}"
    )


def loop_cells(runs: list[dict[str, Any]]) -> list[str]:
    def mean(name: str) -> float | None:
        values = [run[name] for run in runs if run[name] is not None]
        return sum(values) / len(values) if values else None

    exact, dense = (sum(run[name] for run in runs) / len(runs) for name in ("milliseconds", "tuned_dense_milliseconds"))
    rate = mean("acceptance_rate")
    counts = ["none" if rate is None else f"{rate:.1%}", f"{mean('tokens_per_round'):.2f}", f"{mean('slow_share'):.1%}"]
    return [f"{exact:.2f}", f"{dense:.2f}", f"{dense / exact:.2f}×", *counts]
