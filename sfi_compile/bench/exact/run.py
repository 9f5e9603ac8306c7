"""From a request for exact mode to its results."""

from collections.abc import Iterator
from typing import Any

from sfi_compile import Config
from sfi_compile.bench import loops
from sfi_compile.bench.exact import costs, projection, tasks
from sfi_compile.bench.exact.runs import DRAFTED
from sfi_compile.bench.models import ModelSource
from sfi_compile.bench.request import Request
from sfi_compile.bench.sizes import Size, parse_sizes
from sfi_compile.checks import check_choice
from sfi_compile.evaluation import texts
from sfi_compile.evaluation.results import options_of

_GPU_SIZES, _CPU_SIZES = "3x128K,4x64K,4x2K", "1x4K"
_LEAST_TOKENS = 16
_CONTEXT, _TASK_TOKENS, _GPU_TOKENS, _CPU_TOKENS = 7680, 256, 512, 32


class Exact:
    """Checks all input before any weights are loaded."""

    def __init__(
        self, request: Request, source: ModelSource, configs: list[Config], text: str, sizes: list[Size], on_gpu: bool
    ) -> None:
        self._source, self._configs, self._config, self._text = source, configs, configs[0], text
        self._draft_weights = request.draft_weights
        usual_tokens = (_GPU_TOKENS if on_gpu else _CPU_TOKENS) if source.is_random else _TASK_TOKENS
        self._new_tokens = request.new_tokens or usual_tokens
        if self._new_tokens < _LEAST_TOKENS:
            raise ValueError(f"--new-tokens must be at least {_LEAST_TOKENS} for exact mode, not {self._new_tokens}.")
        if source.is_random:
            self._sizes = sizes or parse_sizes(_GPU_SIZES if on_gpu else _CPU_SIZES)
            if any(size.new_tokens for size in self._sizes):
                raise ValueError("For exact mode, --sizes takes no +. Use --new-tokens.")
            self._measured = projection.read_acceptance(request.acceptance) if request.acceptance else []
            return
        if request.sizes or request.acceptance:
            raise ValueError("For exact mode, --sizes and --acceptance need shapes, not a checkpoint.")
        self._context = request.context or _CONTEXT
        if self._config.max_interval <= DRAFTED or any(
            costs.kept_share(each, self._context) == 1 for each in self._configs
        ):
            raise ValueError(f"Drafts need a --max-interval above {DRAFTED}, and a --context above the budget.")
        code = texts.read_text(request.code) if request.code else texts.python_source()
        names, rows = tasks.TASKS if request.tasks == "forced" else request.tasks.split(","), request.batch or 1
        for name in names:
            check_choice("task", name, tasks.TASKS)
        sizes_of_prompts = self._context, self._new_tokens, request.samples, rows
        self._prompts = tasks.write_prompts(source, names, text, code, *sizes_of_prompts)

    def measure(self, model: Any) -> Iterator[dict[str, Any]]:
        """The result so far, after each of its rows."""
        options, tokens = options_of(self._config), self._new_tokens
        result: dict[str, Any] = {"options": options, "sampling": loops.SAMPLING, "new_tokens": tokens}
        if self._source.is_random:
            for size in self._sizes:
                row = costs.measure(self._source, model, self._text, size, self._config, tokens, self._draft_weights)
                result.setdefault("costs", []).append({**row, "projections": projection.project(row, self._measured)})
                yield result
        else:
            result["context"] = self._context
            for trial in tasks.measure(model, self._prompts, self._configs, self._context, tokens, self._draft_weights):
                result.setdefault("trials", []).append(trial)
                yield result

    def table(self, result: dict[str, Any]) -> str:
        return costs.table(result) + projection.table(result) if self._source.is_random else tasks.table(result)
