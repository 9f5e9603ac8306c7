"""Exact mode's whole loop beside tuned dense, on a checkpoint's tasks or on shapes with random weights."""

import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from sfi_compile import report
from sfi_compile.bench import timing
from sfi_compile.bench.job import Job, Size, text_rows
from sfi_compile.checks import check_choice
from sfi_compile.evaluation.readers import free_memory
from sfi_compile.evaluation.results import share_cells, tabulate
from sfi_compile.instruments import Hooks, OwnLoop, Settings

_TASKS = ("prose", "code", "quote")
_GPU_CALLS = 3
_OPENING = 48  # tokens of the reply that the prompt gives away, or a small model would not go on quoting


def measure(job: Job) -> Iterator[dict[str, Any]]:
    is_random = job.is_random
    new_tokens = job.new_tokens((512 if job.on_gpu else 32) if is_random else 256, "exact mode")
    sizes = job.sizes("3x128K,4x64K,4x2K", "1x4K") if is_random else job.sizes("1x7680", "1x7680")
    batches = [(size, *batch) for size in sizes for batch in _batches(job, size, new_tokens)]
    model = job.load_model()
    result: dict[str, Any] = {"new_tokens": new_tokens, "rows": []}
    for size, task, prompts in batches:
        timing.progress(f"exact mode on {task or 'random weights'} at {size}")
        loop = OwnLoop(model, job.config.compiler)
        free_memory()
        if is_random:
            loop.fill_at_random(text_rows(job.ids, size.batch, size.context), new_tokens)
        else:
            loop.prefill(prompts, new_tokens)
        row: dict[str, Any] = {"batch": size.batch, "context": size.context, "task": task}
        row["tuned_dense_milliseconds"] = timing.tuned_dense_for_reply(loop, new_tokens)
        # A small model's greedy text soon repeats itself, which is easy to draft. But a sampled quote soon strays.
        sampling: dict[str, Any] = timing.SAMPLING | {"do_sample": task != "quote"}
        for weights in dict.fromkeys((None, job.flags.draft_weights)):
            settings = Settings(max_new_tokens=new_tokens, exact=True, draft_weights=weights, **sampling)
            result["rows"].append(row | _time(job, loop, settings))
            yield result


def _batches(job: Job, size: Size, new_tokens: int) -> Iterator[tuple[str | None, list[list[int]]]]:
    """Each batch's task and prompts. They are those of `sfi eval`, but the model writes the reply itself."""
    job.check_size(size.batch, size.context + new_tokens)
    if job.is_random:
        yield None, []
        return
    for task in _TASKS if job.flags.tasks == "forced" else job.flags.tasks.split(","):
        check_choice("task", task, _TASKS)
        samples = job.flags.samples * size.batch
        plan = job.plan([job.config], tasks=task, context=size.context, steps=_OPENING + new_tokens, samples=samples)
        prompts = [document.tokens + trial.question + trial.reply[:_OPENING] for document, trial in plan.cases]
        yield from ((task, prompts[start : start + size.batch]) for start in range(0, len(prompts), size.batch))


def _time(job: Job, loop: OwnLoop, settings: Settings) -> dict[str, Any]:
    """The figures of a whole call, after one that compiles and captures. On a GPU it is the median of several."""
    calls = []
    for seed in range(1 + (_GPU_CALLS if job.on_gpu else 1)):
        torch.manual_seed(seed)  # a seed in the settings would turn the loop's clock off
        with report() as counts:
            seconds = timing.wall_seconds(partial(list, loop.decode(job.config, settings, Hooks())), job.device)
        shown = {name: getattr(counts, name) for name in ("acceptance_rate", "tokens_per_round", "slow_share")}
        calls.append({"milliseconds": seconds / (settings.max_new_tokens - 1) * 1000, **shown})
    times = [call["milliseconds"] for call in calls]
    median = calls[times.index(statistics.median_low(times[1:]))]
    weights = {"draft_weights": settings.draft_weights, "draft_weight_bytes": loop.draft_bytes}
    return {**weights, **median, "milliseconds_by_call": times}


def table(result: dict[str, Any]) -> str:
    lines = []
    for row in result["rows"]:
        names = str(Size(row["batch"], row["context"])), row["task"], row["draft_weights"] and "8-bit drafts"
        dense = row["tuned_dense_milliseconds"]
        line = {
            "": ", ".join(filter(None, names)),
            "exact": f"{row['milliseconds']:.2f}",
            "tuned dense": f"{dense:.2f}",
        }
        line["speed-up"] = f"{dense / row['milliseconds']:.2f}×"
        lines.append(line | {"tokens a round": f"{row['tokens_per_round']:.2f}"} | share_cells(row))
    caveat = "" if result["rows"][0]["task"] else " Drafts on random weights say nothing of a real model's."
    return tabulate(f"Milliseconds a token, over {result['new_tokens']} new ones.{caveat}", lines)
