"""On a checkpoint, the rows are `sfi eval`'s teacher-forced trials. Shapes with random weights give only speed."""

import gc
import importlib.util
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sfi_compile import Config
from sfi_compile.bench import loops
from sfi_compile.bench.dense import DENSE_STEPS, OWN_KERNEL, UNMASKED_SDPA, dense_config
from sfi_compile.bench.models import ModelSource
from sfi_compile.bench.pacing import Pacer
from sfi_compile.bench.presets.fidelity import Case, Judge, prompts_of, replies_of
from sfi_compile.bench.request import Request
from sfi_compile.bench.sizes import Size, parse_sizes
from sfi_compile.bench.sweep import TUNED_DENSE, positions_for
from sfi_compile.bench.timing import progress, read_rate, wall_seconds
from sfi_compile.bench.workload import text_rows
from sfi_compile.checks import check_choice
from sfi_compile.evaluation import plan
from sfi_compile.evaluation.comparison import SHARES, sizes_of
from sfi_compile.evaluation.fp8 import FP8, RoundedAttention
from sfi_compile.evaluation.results import options_of
from sfi_compile.evaluation.tasks import FORCED_TASKS
from sfi_compile.instruments import PRESETS, OwnLoop, most_read_whole, preset_for
from sfi_compile.models.config import layer_count
from sfi_compile.models.loading import with_8_bit_weights

EIGHT_BIT, DENSE = ("int8-weights", "fp8-weights", "fp8-cache"), "dense"
POLICIES = (*PRESETS, "fp8")
_GPU_SIZE, _CPU_SIZE = "4x32000", "1x7680"
_GPU_STEPS, _CPU_STEPS = 256, 32  # also the most that are timed
_CLOSE_TURNS = 3

_Timings = dict[str, dict[str, float]]  # by policy, then by figure


class Presets:
    """Checks all input before any weights are loaded."""

    def __init__(
        self, request: Request, source: ModelSource, config: Config, text: str, sizes: list[Size], device: torch.device
    ) -> None:
        on_gpu, names = device.type == "cuda", POLICIES if request.policies is None else request.policies
        for name in names:
            check_choice("policy", name, POLICIES)
        for name in request.tasks.split(","):
            check_choice("task", name, ("forced", *FORCED_TASKS))
        self._variants = request.eight_bit or []
        for name in self._variants:
            check_choice("8-bit variant", name, EIGHT_BIT)
            if name.endswith("weights") and importlib.util.find_spec("torchao") is None:
                raise ValueError(f"{name} needs torchao. Install it with: pip install torchao")
        self._source, self._text, self._dense, self._has_fp8 = source, text, dense_config(config), "fp8" in names
        self._sizes = sizes or parse_sizes(_GPU_SIZE if on_gpu else _CPU_SIZE)
        if any(size.new_tokens for size in self._sizes):
            raise ValueError("For the presets, --sizes takes no +. Use --steps.")
        steps = request.steps or (_GPU_STEPS if on_gpu else _CPU_STEPS)
        self._steps = min(steps, _GPU_STEPS)
        trigger = source.tokenize(text)[1]
        self._configs = {name: replace(each, **trigger) for name, each in _configs_for(names, config).items()}
        if not self._configs:
            raise ValueError("--policies must name a preset.")
        self._cases: dict[Size, list[Case]] = {}
        for size in () if source.is_random else self._sizes:
            asked = plan.Request(
                source.name, request.text, request.code, request.tasks, size.context, steps, None, request.samples, 0
            )
            documents = plan.Plan(
                asked, source.config, trigger["tokenizer"], list(self._configs.values()), device
            ).documents
            self._cases[size] = [(document, trial) for document in documents for trial in document.trials]
            source.check_length(max(map(len, prompts_of(self._cases[size]))) + positions_for(self._steps))

    def measure(self, model: Any) -> Iterator[dict[str, Any]]:
        """The result so far, after each size."""
        result = {"layers": layer_count(model.config), "timed_steps": self._steps, "sampling": loops.SAMPLING}
        rows, rate = [], read_rate(model.device)
        result["read_bytes_per_second"] = rate
        for size in self._sizes:
            judges: dict[int, Judge] = {}  # by batch
            for variant in (None, *self._variants):
                progress(f"{size} with {variant}" if variant else str(size))
                gc.collect()  # the last run's cache
                loop = _loop_for(model, size.batch, variant)
                measured = self._on_shapes(loop, size) if self._source.is_random else self._on_cases(loop, size, judges)
                measured["dense_floor_milliseconds"] = loop.least_bytes(1) / rate * 1000
                for policy in (each for each in measured["policies"].values() if "milliseconds" in each):
                    policy["floor_milliseconds"] = loop.least_bytes(policy["bytes_read_share"]) / rate * 1000
                del loop
                rows.append({"batch": size.batch, "context": size.context, "eight_bit": variant, **measured})
                yield {**result, "rows": rows}

    def _on_shapes(self, loop: OwnLoop, size: Size) -> dict[str, Any]:
        room = positions_for(self._steps)
        tokens = text_rows(self._source.tokenize(self._text)[0], size.batch, size.context + room)
        loop.fill_at_random(tokens[:, : size.context], room)
        return self._row([self._time(loop, tokens[:, size.context :].to(loop.decoder.device))], {})

    def _on_cases(self, loop: OwnLoop, size: Size, judges: dict[int, Judge]) -> dict[str, Any]:
        """A loop that finds `judges` has 8 bits somewhere, so its dense steps are scored too."""
        cases, device, timings, prefills = self._cases[size], loop.decoder.device, [], []
        trials: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for start in range(0, len(cases), size.batch):
            # The last batch is filled up with the first cases, which are not scored again.
            batch, fresh = [cases[(start + row) % len(cases)] for row in range(size.batch)], len(cases) - start
            room = max(positions_for(self._steps), *(len(trial.reply) for _, trial in batch))
            prefills.append(wall_seconds(partial(loop.prefill, prompts_of(batch), room), device))
            timings.append(self._time(loop, replies_of(batch, room).to(device)))
            if is_variant := start in judges:
                trials[DENSE] += judges[start].score(loop, self._dense)[:fresh]
            judge = judges[start] if is_variant else Judge(loop, batch, self._dense)
            if self._variants:
                judges[start] = judge
            for name, config in self._configs.items():
                trials[name] += judge.score(loop, config)[:fresh]
            if self._has_fp8 and not is_variant:  # last, since it spoils the cache
                trials[FP8] += judge.score(loop, self._dense, RoundedAttention(in_place=True))[:fresh]
        return {"prefill_seconds": statistics.median(prefills), **self._row(timings, trials)}

    def _time(self, loop: OwnLoop, text: Tensor) -> _Timings:
        def run(config: Config, steps: int, sdpa: bool = False) -> dict[str, float]:
            if not sdpa:  # so that the first steps compile nothing
                loops.time_own_loop(loop, text, config, Pacer(1, text.device))
            timing = loops.time_own_loop(loop, text, config, pacer := Pacer(steps, text.device), sdpa)
            shares = {name: getattr(timing, name) for name in SHARES} | {"state_share": loop.state_share}
            return {"milliseconds": timing.milliseconds, "first_steps_seconds": pacer.first_steps_seconds, **shares}

        # Where little is skipped, the difference is small enough for the number of steps and the order to matter.
        is_close = loop.ids.shape[1] <= 2 * max(map(most_read_whole, self._configs.values()))
        dense_steps = self._steps if is_close else min(self._steps, DENSE_STEPS)

        baselines = [OWN_KERNEL] if loop.cache_dtype else [OWN_KERNEL, UNMASKED_SDPA]  # which takes no FP8

        def turn() -> _Timings:
            dense = {name: run(self._dense, dense_steps, name == UNMASKED_SDPA) for name in baselines}
            return dense | {name: run(config, self._steps) for name, config in self._configs.items()}

        timings = _averaged([turn() for _ in range(_CLOSE_TURNS if is_close else 1)], statistics.median)
        tuned = min(map(timings.pop, baselines), key=lambda each: each["milliseconds"])
        return {**timings, TUNED_DENSE: tuned}

    def _row(self, timings: list[_Timings], trials: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
        """Timings are means over the batches."""
        means = _averaged(timings, statistics.fmean)
        policies = {name: {"options": options_of(config), **means[name]} for name, config in self._configs.items()}
        for name, records in trials.items():
            policies.setdefault(name, {}).update(tasks=_by_task(records), trials=records)
        return {"tuned_dense_milliseconds": means[TUNED_DENSE]["milliseconds"], "policies": policies}


def _loop_for(model: Any, rows: int, variant: str | None) -> OwnLoop:
    kind, _, part = (variant or "").partition("-")
    return OwnLoop(
        with_8_bit_weights(model, kind) if part == "weights" else model, rows, kind if part == "cache" else None
    )


def _averaged(timings: list[_Timings], average: Callable[[list[float]], float]) -> _Timings:
    return {
        name: {key: average([each[name][key] for each in timings]) for key in first}
        for name, first in timings[0].items()
    }


def _configs_for(names: Iterable[str], config: Config) -> dict[str, Config]:
    """Each preset keeps its own budget, but for what the flags changed. Other flags make a policy of their own."""
    usual = sizes_of(Config(selected=preset_for(config.preset, config.selection)["selected"]))
    shared: dict[str, Any] = {name: count for name, count in sizes_of(config).items() if count != usual[name]}
    shared |= {"dense_layers": config.dense_layers, "compiler": config.compiler}
    configs = {name: Config(preset=name, **shared) for name in names if name in PRESETS}
    return configs if config == Config(preset=config.preset, **shared) else {**configs, "custom": config}


def _by_task(records: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    groups = {task: [each for each in records if each["task"] == task] for task in FORCED_TASKS}
    return {
        task: {score: statistics.fmean(each[score] for each in group) for score in ("kl", "top1")}
        for task, group in groups.items()
        if group
    }
