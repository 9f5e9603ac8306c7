"""One run of the benchmark, from its request to its results."""

from collections.abc import Iterator
from importlib import metadata
from typing import Any

import torch

from sfi_compile import Config
from sfi_compile.bench import kernels, loops, models, one_liner, questions, start_up, steps, sweep_output, totals
from sfi_compile.bench.exact.run import Exact
from sfi_compile.bench.presets.output import presets_table
from sfi_compile.bench.presets.run import Presets
from sfi_compile.bench.request import CPU_SIZES, GPU_SIZES, Request
from sfi_compile.bench.serving.output import serving_table
from sfi_compile.bench.serving.run import Serving
from sfi_compile.bench.sizes import Size, parse_sizes
from sfi_compile.bench.sweep import Sweep, positions_for
from sfi_compile.bench.timing import log, settle_graph_launches
from sfi_compile.bench.workload import WARM_UP_STEPS, Workload
from sfi_compile.evaluation import texts
from sfi_compile.evaluation.results import options_of, setting_of
from sfi_compile.models.config import attention_shape, layer_count
from sfi_compile.models.refusals import Unsupported

FORMAT_VERSION = 1
_SEEDED_SLOW_SHARE = 0.12


class Bench:
    """Checks all input before any weights are loaded."""

    def __init__(self, request: Request, configs: list[Config], device: torch.device, dtype: torch.dtype) -> None:
        """The first of `configs` is timed. The others are budgets for exact mode's acceptance."""
        if request.slow_share is not None and not 0 <= request.slow_share <= 1:
            raise ValueError(f"--slow-share must be from 0 to 1, not {request.slow_share}.")
        self._request = request
        self._config = configs[0]
        self._placement = (device, dtype)
        on_gpu = device.type == "cuda"
        self._text = texts.read_text(request.text) if request.text else texts.python_reference()
        self._source = source = models.ModelSource.of(
            request.model or ("qwen3-4b" if on_gpu else "smollm2-135m"), request.layers
        )
        self._parts = parts = [request.only] if request.only else ["kernels", "steps", "sweep"]
        self._steps = request.steps or (256 if on_gpu else 32)
        self._new_tokens = (2048 if on_gpu else self._steps) if request.new_tokens is None else request.new_tokens
        self._slow_share = _SEEDED_SLOW_SHARE * source.is_random if request.slow_share is None else request.slow_share
        self._kernels_size, self._steps_size = (
            (request.batch or (batch if on_gpu else 1), request.context or (context if on_gpu else 4096))
            for batch, context in ((16, 16384), (4, 65536))
        )
        batch, context = self._steps_size
        chosen = request.sizes or ([Size(batch, context)] if request.batch or request.context else [])
        self._sizes = chosen or parse_sizes(GPU_SIZES if on_gpu else CPU_SIZES)

        if "steps" in parts:
            source.check_length(context + WARM_UP_STEPS + self._steps)
        if "one-liner" in parts:
            source.check_length(context + positions_for(self._steps))
            source.check_cache(batch, context + self._steps, device, dtype)
        self._questions_size = chosen[0] if request.sizes else Size(request.batch or 16, context)
        if "questions" in parts:
            source.check_length(self._questions_size.context + 2 * questions.QUESTION_TOKENS + self._steps)
        self._exact = Exact(request, source, configs, self._text, chosen, on_gpu) if "exact" in parts else None
        self._presets = Presets(request, source, configs[0], self._text, chosen, device) if "presets" in parts else None
        self._serving = Serving(request, source, configs[0], self._text, chosen, dtype) if "serving" in parts else None
        if "sweep" in parts and (request.sizes or request.only == "sweep"):
            self._check_sweep()
        # A default size that does not fit fails in its turn, so that the parts before it still run.
        if chosen or request.steps or request.new_tokens:
            if "kernels" in parts:
                source.check_cache(*self._kernels_size, device, dtype, kernels.CACHES)
            if "steps" in parts and (request.batch or request.context or request.steps):
                source.check_cache(batch, context + self._steps, device, dtype)
            if "sweep" in parts or "presets" in parts or ("exact" in parts and source.is_random):
                for each in chosen or self._sizes[:1]:
                    source.check_cache(each.batch, each.length(max(self._steps, self._new_tokens)), device, dtype)
        subject = {"model": source.name, "random_weights": source.is_random}
        self.results: dict[str, Any] = {"version": FORMAT_VERSION, **setting_of(device, dtype), **subject}

    @torch.no_grad()
    def run(self) -> Iterator[str]:
        """Adds to `results`. Yields an empty text after each row, and a part's table once it is complete."""
        results, source = self.results, self._source
        if self._serving is not None:  # whose servers need the device to themselves
            results["packages"]["vllm"] = metadata.version("vllm")
            for results["serving"] in self._serving.measure():
                yield ""
            yield serving_table(results)
            return
        if "start-up" in self._parts:
            for results["start_up"] in start_up.measure(source, self._config.compiler, *self._placement):
                yield ""
            yield start_up.table(results["start_up"])
            return
        settle_graph_launches(self._placement[0])
        if "kernels" in self._parts:
            results["kernels"] = kernels.measure(attention_shape(source.config), *self._kernels_size, *self._placement)
            yield kernels.table(results["kernels"])
        model = source.load(*self._placement) if self._parts != ["kernels"] else None
        if self._exact is not None:
            for results["exact"] in self._exact.measure(model):
                yield ""
            yield self._exact.table(results["exact"])
        if self._presets is not None:
            for results["presets"] in self._presets.measure(model):
                yield ""
            yield presets_table(results)
        if "questions" in self._parts:
            subject = source, model, self._text, self._config
            results["questions"] = questions.measure(*subject, self._questions_size, self._steps)
            yield questions.table(results["questions"])
        if "one-liner" in self._parts:
            length = self._steps_size[1] + positions_for(self._steps)
            workload = Workload(source, model, self._text, *self._steps_size, length)
            results["one_liner"] = one_liner.measure(workload, self._config, self._steps)
            yield one_liner.table(results["one_liner"])
        if "steps" in self._parts:
            workload = Workload(
                source, model, self._text, *self._steps_size, self._steps_size[1] + WARM_UP_STEPS + self._steps
            )
            results["steps"] = steps.measure(workload, self._steps, self._config, self._slow_share)
            del workload
            yield steps.table(results["steps"], source)
        if "sweep" in self._parts:
            try:
                yield from self._sweep(Sweep(source, model, self._text, self._config, self._steps, self._slow_share))
            except (Unsupported, models.TooLong) as error:
                if self._request.only:
                    raise
                log.warning("The sweep is left out. %s", error)

    def _check_sweep(self) -> None:
        whole = self._sizes[0].context + positions_for(self._new_tokens)
        self._source.check_length(max(whole, *(size.length(positions_for(self._steps)) for size in self._sizes)))

    def _sweep(self, sweep: Sweep) -> Iterator[str]:
        self._check_sweep()
        result: dict[str, Any] = {
            "layers": layer_count(sweep.model.config),
            "timed_steps": sweep.steps,
            "options": options_of(sweep.config),
            "sampling": loops.SAMPLING,
            "read_bytes_per_second": sweep.read_rate,
            "rows": [],
        }
        if self._new_tokens:
            result["generation"] = totals.measure_generation(sweep, self._sizes[0], self._new_tokens)
            result["prefill"] = totals.measure_prefill(sweep, max(size.context for size in self._sizes))
        for size in self._sizes:
            result["rows"].append(sweep.measure(size, is_headline=not result["rows"]))
            self.results["sweep"] = result
            yield ""
        yield sweep_output.table(self.results)
