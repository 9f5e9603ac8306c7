"""What each part of a round costs, on random weights, and what the whole loop then does."""

import gc
import itertools
from dataclasses import replace
from typing import Any

import torch

from sfi_compile import Config
from sfi_compile.bench.exact.runs import DRAFTED, LOOP, WITH_DRAFT_WEIGHTS, Prompted, median_milliseconds
from sfi_compile.bench.models import ModelSource
from sfi_compile.bench.sizes import Size
from sfi_compile.bench.sweep import TUNED_DENSE
from sfi_compile.bench.timing import progress
from sfi_compile.bench.workload import Workload
from sfi_compile.evaluation.results import format_table
from sfi_compile.instruments import DRAFT, WIDTHS, OwnLoop, budget_of, most_read_whole

VERIFY, HOST = f"verify {DRAFTED + 1}", "host"
_TIMED_WIDTHS = [width for width in WIDTHS if width > DRAFTED]
_ROUNDS = 6


def kept_share(config: Config, context: int) -> float:
    return min(budget_of(config) / context, 1)


def measure(
    source: ModelSource, model: Any, text: str, size: Size, config: Config, new_tokens: int, draft_weights: str | None
) -> dict[str, Any]:
    progress(f"exact mode at {size}")
    # The last size's cache, and its blocks: split up for this one, they could leave too little for a cache that fits.
    gc.collect()
    torch.cuda.empty_cache()
    # Enough for the timed rounds to outgrow the budget, or the loop would keep no sketch.
    room = max(new_tokens, (_ROUNDS + 3) * WIDTHS[-1], most_read_whole(config) + 1 - size.context)
    workload = Workload(source, model, text, size.batch, size.context, size.context + room)
    prompted = Prompted(OwnLoop(model, size.batch), config)
    prompted.loop.adopt(workload.tokens[:, : size.context].cpu(), workload.cache)
    dense = prompted.dense_steps()
    times = {TUNED_DENSE: min(dense.values()), **_time_parts(prompted, room)}
    loops, whole = prompted.loops(new_tokens, draft_weights), prompted.dense(new_tokens, dense[True] < dense[False])
    return {
        "batch": size.batch,
        "context": size.context,
        "kept_share": kept_share(config, size.context),
        "milliseconds": times,
        **{name: {**loop, "tuned_dense_milliseconds": whole} for name, loop in loops.items()},
    }


def _time_parts(prompted: Prompted, room: int) -> dict[str, float]:
    prompted = replace(prompted, config=replace(prompted.config, max_interval=WIDTHS[-1]))
    runs = {width: prompted.with_fixed_drafts(room, width, _ROUNDS if width > DRAFTED else 1) for width in WIDTHS}
    times = {f"verify {width}": median_milliseconds(runs[width].seconds[width]) for width in _TIMED_WIDTHS}
    draft = median_milliseconds((loop := runs[DRAFTED + 1]).seconds[DRAFT])
    whole = median_milliseconds(end - start for start, end in itertools.pairwise(loop.round_ends))
    # Earlier files have a Selector's time.
    return {DRAFT: draft, "select": 0.0, **times, HOST: max(whole - DRAFTED * draft - times[VERIFY], 0)}


def table(result: dict[str, Any]) -> str:
    parts = (TUNED_DENSE, DRAFT, *(f"verify {width}" for width in _TIMED_WIDTHS), HOST)
    costs = [["batch × context", *parts, f"{VERIFY} ÷ tuned dense"]]
    whole = [["batch × context", "exact", TUNED_DENSE, "speed-up", "acceptance", "tokens a round", "slow share"]]
    for row in result["costs"]:
        label, times = str(Size(row["batch"], row["context"])), row["milliseconds"]
        ratio = times[VERIFY] / times[TUNED_DENSE]
        costs.append([label, *(f"{times[part]:.2f}" for part in parts), f"{ratio:.2f}"])
        whole += loop_lines(label, [row])
    return (
        f"Milliseconds for each part of a round, sampling included (random weights)\n{format_table(costs)}\n\n"
        f"Milliseconds a token over {result['new_tokens']} new ones. Acceptance on random weights "
        f"says nothing of a real model's.\n{format_table(whole)}"
    )


def loop_lines(label: str, rows: list[dict[str, Any]]) -> list[list[str]]:
    labels = {LOOP: label, WITH_DRAFT_WEIGHTS: f"{label}, 8-bit drafts"}
    return [
        [own, *_loop_cells([row[name] for row in rows])] for name, own in labels.items() if rows and name in rows[0]
    ]


def _loop_cells(runs: list[dict[str, Any]]) -> list[str]:
    def mean(name: str) -> float | None:
        values = [run[name] for run in runs if run[name] is not None]
        return sum(values) / len(values) if values else None

    exact, dense = (sum(run[name] for run in runs) / len(runs) for name in ("milliseconds", "tuned_dense_milliseconds"))
    rate = mean("acceptance_rate")
    counts = ["none" if rate is None else f"{rate:.1%}", f"{mean('tokens_per_round'):.2f}", f"{mean('slow_share'):.1%}"]
    return [f"{exact:.2f}", f"{dense:.2f}", f"{dense / exact:.2f}×", *counts]
