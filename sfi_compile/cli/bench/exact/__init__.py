"""`sfi bench --only exact`: acceptance on a checkpoint, or step costs on random weights and a projection from both."""

import argparse
from collections.abc import Iterator
from typing import Any

from sfi_compile.cli import flags, inputs, outputs
from sfi_compile.cli.bench import loops
from sfi_compile.cli.bench.exact import costs, projection, tasks
from sfi_compile.cli.bench.exact.runs import DRAFTED
from sfi_compile.cli.bench.models import ModelSource
from sfi_compile.cli.bench.sizes import Size, parse_sizes
from sfi_compile.config import Config
from sfi_compile.kernels.verification import MOST_QUERIES

_GPU_SIZES, _CPU_SIZES = "3x128K,4x64K,4x2K", "1x4K"
_CONTEXT, _TASK_TOKENS, _GPU_TOKENS, _CPU_TOKENS = 7680, 256, 512, 32


class Exact:
    """Checks all input before any weights are loaded."""

    def __init__(
        self,
        arguments: argparse.Namespace,
        source: ModelSource,
        config: Config,
        text: str,
        sizes: list[Size],
        on_gpu: bool,
    ) -> None:
        self._source, self._config, self._text = source, config, text
        usual_tokens = (_GPU_TOKENS if on_gpu else _CPU_TOKENS) if source.is_random else _TASK_TOKENS
        self._new_tokens = arguments.new_tokens or usual_tokens
        if self._new_tokens < MOST_QUERIES:
            raise ValueError(f"--new-tokens must be at least {MOST_QUERIES} for exact mode, not {self._new_tokens}.")
        if source.is_random:
            self._sizes = sizes or parse_sizes(_GPU_SIZES if on_gpu else _CPU_SIZES)
            if any(size.new_tokens for size in self._sizes):
                raise ValueError("For exact mode, --sizes takes no +. Use --new-tokens.")
            self._measured = projection.read_acceptance(arguments.acceptance) if arguments.acceptance else []
            return
        if arguments.sizes or arguments.batch or arguments.acceptance:
            raise ValueError("For exact mode, --sizes, --batch and --acceptance need shapes, not a checkpoint.")
        self._context = arguments.context or _CONTEXT
        self._configs = flags.with_other_budgets(config, arguments)
        if config.max_interval <= DRAFTED or any(costs.kept_share(each, self._context) == 1 for each in self._configs):
            raise ValueError(f"Drafts need a --max-interval above {DRAFTED}, and a --context above the budget.")
        code = inputs.read_text(arguments.code) if arguments.code else inputs.python_source()
        self._prompts = tasks.write_prompts(source, text, code, self._context, self._new_tokens, arguments.samples)

    def measure(self, model: Any) -> Iterator[dict[str, Any]]:
        """The result so far, after each of its rows."""
        options, tokens = outputs.options_of(self._config), self._new_tokens
        result: dict[str, Any] = {"options": options, "sampling": loops.SAMPLING, "new_tokens": tokens}
        if self._source.is_random:
            for size in self._sizes:
                row = costs.measure(self._source, model, self._text, size, self._config, tokens)
                result.setdefault("costs", []).append({**row, "projections": projection.project(row, self._measured)})
                yield result
        else:
            result["context"] = self._context
            for trial in tasks.measure(model, self._prompts, self._configs, self._context, tokens):
                result.setdefault("trials", []).append(trial)
                yield result

    def table(self, result: dict[str, Any]) -> str:
        return costs.table(result) + projection.table(result) if self._source.is_random else tasks.table(result)
