"""Whole replies to real prompts, with drafts and without."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from sfi_compile import report
from sfi_compile.bench import timing
from sfi_compile.bench.job import Job
from sfi_compile.checks import check_choice
from sfi_compile.evaluation.inputs.chats import REQUESTS, chat_prompts
from sfi_compile.evaluation.inputs.prompts import Prompts
from sfi_compile.evaluation.results import tabulate
from sfi_compile.evaluation.scoring import kl_from_dense
from sfi_compile.instruments import Hooks, OwnLoop, Settings, most_read_whole
from sfi_compile.models.config import configured_ends, position_limit

_MODES: dict[str, dict[str, Any]] = {"plain": {}, "drafts": {"drafts": True}, "exact": {"exact": True}}
_SHOWN = ("tokens_per_round", "slow_share")


def measure(job: Job) -> Iterator[dict[str, Any]]:
    new_tokens = job.new_tokens(256, "replies")
    tasks = _prompts_by_task(job, new_tokens)
    model = job.load_model()
    sampling = {} if job.flags.greedy else timing.SAMPLING
    settings = Settings(max_new_tokens=new_tokens, eos_token_ids=configured_ends(model), **sampling)
    result: dict[str, Any] = {"new_tokens": new_tokens, "greedy": job.flags.greedy, "rows": []}
    for task, prompts in tasks.items():
        replies = _Replies(job, OwnLoop(model, job.config.compiler), prompts, settings)
        row: dict[str, Any] = {
            "task": task,
            "prompts": len(prompts),
            "context": statistics.median_high(map(len, prompts)),
        }
        skips = max(map(len, prompts)) + new_tokens > most_read_whole(job.config)
        row["modes"] = {}
        for mode in _MODES if skips else ("exact",):  # or the others are dense, too
            timing.progress(f"{mode} replies to {task}")
            row["modes"][mode] = replies.timed(_MODES[mode]) | replies.fidelity(_MODES[mode])
        row["tuned_dense_milliseconds"] = replies.tuned_dense(row["modes"]["exact"]["tokens_by_prompt"])
        result["rows"].append(row)
        yield result


def _prompts_by_task(job: Job, new_tokens: int) -> dict[str, list[list[int]]]:
    flags, tokenizer = job.flags, job.config.tokenizer
    if job.is_random:
        raise ValueError("Replies need a checkpoint, since random weights say nothing of how many drafts stand.")
    tasks: dict[str, list[list[int]]] = defaultdict(list)
    if flags.prompts:
        for document in Prompts(
            flags.prompts, tokenizer, position_limit(job.model_config), new_tokens, False
        ).documents:
            for trial in document.trials:
                tasks[trial.task].append(document.tokens + trial.question)
    else:
        (batch, context, _), *others = job.sizes("1x2K", "1x1K")
        if batch > 1 or others:
            raise ValueError("Replies take one size with one row, as --sizes 1x2K. For batches, use --only exact.")
        for task in REQUESTS if flags.tasks == "forced" else flags.tasks.split(","):
            check_choice("task", task, REQUESTS)
            tasks[task] = chat_prompts(task, flags.code if task == "code" else flags.text, tokenizer, context)
    job.check_size(1, max(len(each) for prompts in tasks.values() for each in prompts) + new_tokens)
    return tasks


class _Replies:
    """One task's prompts. All are prefilled densely, into one cache, so that their replies share CUDA graphs."""

    def __init__(self, job: Job, loop: OwnLoop, prompts: list[list[int]], settings: Settings) -> None:
        self._job, self._loop, self._prompts, self._settings = job, loop, prompts, settings
        self._room = max(map(len, prompts)) + settings.max_new_tokens

    def timed(self, mode: dict[str, Any]) -> dict[str, Any]:
        """The figures of all replies, from first token to last."""
        settings = replace(self._settings, **mode)
        for prompt in self._prompts[-2:]:  # to compile and capture
            self._feed(prompt)
            self._reply(replace(settings, eos_token_ids=()), seed=len(self._prompts))
        with report() as counts:
            replies = []
            for seed, prompt in enumerate(self._prompts):
                self._feed(prompt)
                replies.append(self._reply(settings, seed))
        tokens, seconds = map(list, zip(*replies, strict=True))
        figures = {"milliseconds": sum(seconds) / max(sum(tokens), 1) * 1000}
        figures |= {name: getattr(counts, name) for name in _SHOWN}
        return figures | {"tokens_by_prompt": tokens, "seconds_by_prompt": seconds}

    def fidelity(self, mode: dict[str, Any]) -> dict[str, Any]:
        """The mean KL from dense steps along the mode's own replies to the first prompts. Exact mode's is rounding."""
        loop, kls = self._loop, []
        with report() as counts:
            replies = []
            for seed, prompt in enumerate(prompts := self._prompts[: self._job.flags.samples]):
                self._feed(prompt)
                settings = replace(self._settings, **mode, seed=seed, output_logits=True)
                replies.append(list(loop.decode(self._job.config, settings, Hooks())))
        for prompt, columns in zip(prompts, replies, strict=True):
            self._feed(prompt)
            with loop.steps(None) as step:
                for fed, following in zip(columns, columns[1:], strict=False):
                    logits: Any = following.logits
                    kls.append(kl_from_dense(logits, step(fed.tokens.tolist())))
        return {"kl": torch.cat(kls).mean().item() if kls else None, "kl_slow_share": counts.slow_share}

    def tuned_dense(self, tokens: list[int]) -> float:
        """Its milliseconds a token, with each prompt counting for so many."""
        times = []
        for prompt in self._prompts:
            self._feed(prompt)
            times.append(timing.tuned_dense_for_reply(self._loop, self._settings.max_new_tokens))
        return statistics.fmean(times, [each or 1 for each in tokens])

    def _feed(self, prompt: list[int]) -> None:
        self._loop.resume([prompt], self._room - len(prompt))

    def _reply(self, settings: Settings, seed: int) -> tuple[int, float]:
        torch.manual_seed(seed)  # a seed in the settings would turn the loop's clock off
        times = [time.perf_counter() for _ in self._loop.decode(self._job.config, settings, Hooks())]
        return len(times) - 1, times[-1] - times[0]


def table(result: dict[str, Any]) -> str:
    lines = []
    for row in result["rows"]:
        dense = row["tuned_dense_milliseconds"]
        lines.append({"": f"{row['task']} at {row['context']:,}, tuned dense", "ms a token": f"{dense:.2f}"})
        for name, mode in row["modes"].items():
            line = {"": f"  {name}", "ms a token": f"{mode['milliseconds']:.2f}"}
            line["over tuned dense"] = f"{dense / mode['milliseconds']:.2f}×" if mode["milliseconds"] else ""
            line["tokens a round"] = f"{mode['tokens_per_round'] or 1:.2f}"
            lines.append(line | {"KL": "" if mode["kl"] is None else f"{mode['kl']:.4f}"})
    how = "Greedy" if result["greedy"] else "Sampled"
    return tabulate(f"{how} replies of up to {result['new_tokens']} tokens, without prefill.", lines)
