"""Each preset's speed and fidelity from one run. Shapes with random weights give only speed."""

import importlib.util
import statistics
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sfi_compile import Config
from sfi_compile.bench import timing
from sfi_compile.bench.job import Job, Size, text_rows
from sfi_compile.checks import check_choice
from sfi_compile.config import MODEL_DTYPE
from sfi_compile.evaluation.inputs.tasks import FORCED_TASKS
from sfi_compile.evaluation.inputs.trials import Case
from sfi_compile.evaluation.plots import new_figure
from sfi_compile.evaluation.policies import DENSE, FP8, Decoding, RoundedAttention, is_custom, preset_config
from sfi_compile.evaluation.readers import free_memory
from sfi_compile.evaluation.results import averaged, fidelity_cells, means_by_task, options_of, share_cells, tabulate
from sfi_compile.evaluation.scoring import Scorer
from sfi_compile.instruments import OwnLoop, most_read_whole, sampled_prefill
from sfi_compile.models.loading import with_8_bit_weights
from sfi_compile.models.static_cache import random_dynamic_cache

POLICIES = ("default", "fast", "paper", "fp8")
EIGHT_BIT = ("int8-weights", "fp8-weights")
_MOST_TIMED_STEPS = 256
_TRANSFORMERS_STEPS = 8
_CLOSE_TURNS = 3
_LEAST_KL = 1e-5  # of the plot, whose axis is logarithmic


def measure(job: Job) -> Iterator[dict[str, Any]]:
    presets = _Presets(job)
    model = job.load_model()
    rows: list[dict[str, Any]] = []
    result = {"timed_steps": presets.steps, "read_bytes_per_second": presets.read_rate, "rows": rows}
    for size in presets.sizes:
        scorers: dict[int, Scorer] = {}  # by batch. They keep the 16-bit dense model's logits for the variants.
        for variant in (None, *job.flags.eight_bit):
            timing.progress(f"{size} with {variant}" if variant else str(size))
            free_memory()
            rows.append(presets.row(model, size, variant, scorers))
            yield result
            if variant is None:
                free_memory()
                rows[-1]["transformers_milliseconds"] = _time_transformers(job, model, size)
                yield result


class _Presets:
    """The policies and sizes of a run. On a checkpoint, a batch's rows are `sfi eval`'s teacher-forced trials."""

    def __init__(self, job: Job) -> None:
        flags = job.flags
        for name in flags.policies:
            check_choice("policy", name, POLICIES)
        for name in flags.tasks.split(","):
            check_choice("task", name, ("forced", *FORCED_TASKS))
        for name in flags.eight_bit:
            check_choice("8-bit variant", name, EIGHT_BIT)
            if importlib.util.find_spec("torchao") is None:
                raise ValueError(f"{name} needs torchao. Install it with: pip install torchao")
        self._job = job
        self._configs = {name: preset_config(name, job.options) for name in flags.policies if name != "fp8"}
        if is_custom(job.options):
            self._configs["custom"] = job.config
        if not self._configs:
            raise ValueError("--policies must name a preset.")
        self.steps = min(job.steps, _MOST_TIMED_STEPS)
        self.sizes = job.sizes("4x32000", "1x7680")
        self._room = self.steps + timing.SPARE_POSITIONS
        self._cases: dict[Size, list[Case]] = {}
        for size in self.sizes:
            job.check_size(size.batch, size.context + self._room)
            if not job.is_random:
                plan = job.plan(list(self._configs.values()), context=size.context, steps=job.steps)
                job.check_size(size.batch, plan.positions_needed + timing.SPARE_POSITIONS)
                self._cases[size] = plan.cases
        self.read_rate = timing.read_rate(job.device)

    def row(self, model: Any, size: Size, variant: str | None, scorers: dict[int, Scorer]) -> dict[str, Any]:
        model = with_8_bit_weights(model, variant.removesuffix("-weights")) if variant else model
        loop = OwnLoop(model, self._job.config.compiler)
        self._dtypes = {
            name: loop.cache_dtype_for(each, self._job.flags.cache_dtype) for name, each in self._configs.items()
        }
        timings: dict[str, list[timing.Timing]] = defaultdict(list)  # by policy, then by batch
        trials: dict[str, list[dict[str, Any]]] = defaultdict(list)
        row: dict[str, Any] = {"batch": size.batch, "context": size.context, "eight_bit": variant}
        if self._job.is_random:
            tokens = text_rows(self._job.ids, size.batch, size.context + self._room)
            for cache_dtype in dict.fromkeys((MODEL_DTYPE, *self._dtypes.values())):
                loop.empty_cache(cache_dtype)
                loop.fill_at_random(tokens[:, : size.context], self._room)
                self._time(loop, tokens[:, size.context :], self._on(cache_dtype), timings, cache_dtype == MODEL_DTYPE)
        else:
            row["prefill_seconds"] = statistics.median(self._run_cases(loop, size, scorers, timings, trials))

        dense = averaged(timings[DENSE])
        row["tuned_dense_milliseconds"] = dense["milliseconds"]
        row["dense_floor_milliseconds"] = dense["floor_milliseconds"]
        policies: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, config in self._configs.items():
            policies[name] = {
                "options": options_of(config),
                "cache_dtype": self._dtypes[name],
                **averaged(timings[name]),
            }
        for name, records in trials.items():
            policies[name] |= {"tasks": means_by_task(records, ("kl", "top1")), "trials": records}
        return row | {"policies": dict(policies)}

    def _on(self, cache_dtype: str) -> dict[str, Config]:
        return {name: each for name, each in self._configs.items() if self._dtypes[name] == cache_dtype}

    def _run_cases(
        self, loop: OwnLoop, size: Size, scorers: dict[int, Scorer], timings: Any, trials: Any
    ) -> list[float]:
        """Adds to `timings` and `trials`, and returns the seconds of each batch's prefill."""
        cases = self._cases[size]
        prefills = []
        for start in range(0, len(cases), size.batch):
            # The last batch is filled up with the first cases, which are not scored again.
            batch = [cases[(start + row) % len(cases)] for row in range(size.batch)]
            prompts = [document.tokens + trial.question for document, trial in batch]
            room = max(self._room, *(len(trial.reply) for _, trial in batch))
            loop.empty_cache(MODEL_DTYPE)
            prefills.append(timing.wall_seconds(partial(loop.prefill, prompts, room), self._job.device))
            text = torch.tensor([trial.repeated_reply(room) for _, trial in batch])
            self._time(loop, text, plain := self._on(MODEL_DTYPE), timings)
            is_variant = start in scorers
            scorer = scorers.get(start) or Scorer([trial for _, trial in batch], self._job.config.tokenizer)
            if self._job.flags.eight_bit:
                scorers[start] = scorer
            model, longest = loop.decoder.inner, max(map(len, prompts))
            # These need a prefill of their own.
            own = {name: each for name, each in plain.items() if sampled_prefill(each, model, longest)}
            own |= {name: each for name, each in self._configs.items() if name not in plain}
            policies: dict[str, Decoding] = {DENSE: None}
            policies |= {name: each for name, each in self._configs.items() if name not in own}
            if "fp8" in self._job.flags.policies and not is_variant:  # after those, since it spoils the cache
                policies[FP8] = RoundedAttention(in_place=True)
            for name, policy in (policies | own).items():
                if name in own:
                    loop.empty_cache(self._dtypes[name])
                    loop.prefill(prompts, room, own[name])
                    if name not in plain:
                        self._time(loop, text, {name: own[name]}, timings, has_dense=False)
                with loop.steps(policy) as step:
                    records = zip(cases[start:], scorer.score(step, loop.logits), strict=False)
                if is_variant or name != DENSE:
                    trials[name] += [{"seed": document.seed, **record} for (document, _), record in records]
        return prefills

    def _time(
        self,
        loop: OwnLoop,
        text: Tensor,
        configs: dict[str, Config],
        timings: dict[str, list[timing.Timing]],
        has_dense: bool = True,
    ) -> None:
        def floor(share: float) -> timing.Timing:
            return {"floor_milliseconds": loop.least_bytes(share) / self.read_rate * 1000}

        # Where little is skipped, the difference is small enough for the number of steps and the order to matter.
        is_close = loop.ids.shape[1] <= 2 * max(map(most_read_whole, self._configs.values()))
        dense_steps = self.steps if is_close else min(self.steps, timing.DENSE_STEPS)
        text = text.to(self._job.device)
        turns = defaultdict(list)
        for _ in range(_CLOSE_TURNS if is_close else 1):
            if has_dense:
                turns[DENSE].append(timing.time_tuned_dense(loop, text, dense_steps) | floor(1))
            for name, config in configs.items():
                figures = timing.time_own_loop(loop, text, config, self.steps)
                memory = {"state_share": loop.state_share, "stored_share": loop.stored_share}
                turns[name].append(figures | floor(figures["bytes_read_share"]) | memory)
        for name, each in turns.items():
            timings[name].append(averaged(each, statistics.median))


def _time_transformers(job: Job, model: Any, size: Size) -> float | None:
    """The milliseconds a token of plain `generate`, or None without the memory for it."""
    prompt = text_rows(job.ids, size.batch, max(size.context, 2)).to(job.device)
    try:
        cache = random_dynamic_cache(model, size.batch, prompt.shape[1] - 1)
        return timing.time_transformers_loop(model, prompt, cache, min(job.steps, _TRANSFORMERS_STEPS))["milliseconds"]
    except torch.OutOfMemoryError:
        return None


def table(result: dict[str, Any]) -> str:
    parts = []
    for row in result["rows"]:
        dense = row["tuned_dense_milliseconds"]
        lines = [_speed_cells("tuned dense", dense, dense) | {"floor": f"{row['dense_floor_milliseconds']:.2f}"}]
        if "transformers_milliseconds" in row:
            lines.insert(0, _speed_cells("transformers", row["transformers_milliseconds"], dense))
        whole = [name for name, policy in row["policies"].items() if _equals_dense(policy)]
        for name, policy in row["policies"].items():
            lines.append({"": name})
            if "milliseconds" in policy:
                lines[-1] |= _speed_cells(name, policy["milliseconds"], dense) | share_cells(policy)
                lines[-1] |= {"floor": f"{policy['floor_milliseconds']:.2f}", "memory": f"{policy['state_share']:.1%}"}
                if policy["cache_dtype"] != MODEL_DTYPE:
                    lines[-1]["cache"] = f"{policy['cache_dtype']}, {policy['stored_share']:.0%}"
            if name not in whole or row["eight_bit"]:
                lines[-1] |= fidelity_cells(policy.get("tasks", {}))
        parts.append(tabulate(_title(row), lines))
        if whole:
            parts[-1] += f"\nNothing was skipped by: {', '.join(whole)}. So this does not show SFI's speed or fidelity."
    return "\n\n".join([*parts, "Memory is state, scratch and sketch, over the KV cache."])


def _equals_dense(policy: dict[str, Any]) -> bool:
    return policy.get("kv_read_share") == 1 and policy["cache_dtype"] == MODEL_DTYPE


def _speed_cells(name: str, milliseconds: float | None, dense: float) -> dict[str, str]:
    time = "no memory" if milliseconds is None else f"{milliseconds:.2f}"
    return {"": name, "ms a token": time, "over tuned dense": f"{dense / milliseconds:.2f}×" if milliseconds else ""}


def _title(row: dict[str, Any]) -> str:
    return str(Size(row["batch"], row["context"])) + (f", {row['eight_bit']}" if row["eight_bit"] else "")


def plot(results: dict[str, Any], path: Path) -> None:
    """Plots fidelity against time, for a checkpoint's first size."""
    row = results["presets"]["rows"][0]
    figure = new_figure(7, 4.6, f"{results['model']}, {_title(row)}\n{results['device']}, {results['dtype']}")
    axes = figure.add_subplot(xlabel="ms a token", ylabel="mean KL from dense, a dot for each task", yscale="log")
    for name, policy in row["policies"].items():
        kls = [max(each["kl"], _LEAST_KL) for each in policy["tasks"].values()]
        if name == FP8:
            axes.axhspan(min(kls), max(kls), color="C3", alpha=0.12, label=f"dense on an {FP8}")
        else:
            label = f"{name}, which skipped nothing" if _equals_dense(policy) else name
            axes.plot([policy["milliseconds"]] * len(kls), kls, marker="o", alpha=0.7, label=label)
    axes.axvline(row["tuned_dense_milliseconds"], color="black", linestyle=":", label="tuned dense")
    axes.set_xlim(0, 1.08 * axes.dataLim.xmax)
    axes.yaxis.set_major_formatter("{x:g}")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)
