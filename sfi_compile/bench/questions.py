"""Many questions on one document, through `sfi_compile.generate`: their memory and their time."""

import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sfi_compile import Config, generate, report
from sfi_compile.bench.loops import SAMPLING
from sfi_compile.bench.models import ModelSource
from sfi_compile.bench.sizes import Size, short
from sfi_compile.bench.timing import progress, wall_seconds
from sfi_compile.bench.workload import text_rows
from sfi_compile.evaluation.results import format_table, options_of
from sfi_compile.models.config import layer_count

QUESTION_TOKENS = 32
_UNTIMED = 17  # first tokens, which cover making the sketch and end with a burst


@dataclass
class _Clock:
    """A streamer."""

    times: list[float] = field(default_factory=list)

    def put(self, ids: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        self.times = [each - self.times[0] for each in self.times[1:]]


def measure(source: ModelSource, model: Any, text: str, config: Config, size: Size, steps: int) -> dict[str, Any]:
    """For one question, and then for `size.batch` of them."""
    (ids, trigger_option), on_gpu = source.tokenize(text), model.device.type == "cuda"
    document, options = text_rows(ids, 1, size.context), vars(config) | trigger_option
    usual = {"options": options, "return_dict_in_generate": True, "progress": False, "eos_token_id": None, **SAMPLING}
    caches, rows = [], []
    prefill_seconds = wall_seconds(
        lambda: caches.append(generate(model, document, None, 0, **usual).cache), model.device
    )

    def ask(count: int, turn: int, **settings: Any) -> tuple[Any, list[float]]:
        questions = text_rows(ids[turn + 1 :], count, QUESTION_TOKENS)
        prompts, clock = torch.cat([document.expand(count, -1), questions], 1), _Clock()
        mask, new_tokens = torch.ones_like(prompts), _UNTIMED + steps
        return generate(
            model, prompts, mask, new_tokens, cache=caches[0], streamer=clock, **usual, **settings
        ), clock.times

    for count in dict.fromkeys((1, size.batch)):
        progress(f"{count} × {QUESTION_TOKENS} tokens on a document of {size.context}")
        ask(count, 0)  # which compiles
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(model.device)
        with report() as counts:
            output, times = ask(count, 1)
        peak_bytes = torch.cuda.max_memory_allocated(model.device) if on_gpu else None
        _, processed = ask(count, 2, suppress_tokens=[0])
        plain, with_processor = ((each[-1] - each[_UNTIMED - 1]) / steps * 1000 for each in (times, processed))
        rows.append(
            {
                "questions": count,
                "reused_tokens": min(output.reused_tokens),
                "cache_bytes": output.cache.nbytes,
                "peak_bytes": peak_bytes,
                "first_token_seconds": times[0],
                "milliseconds": plain,
                "with_processor_milliseconds": with_processor,
                "bytes_read_share": counts.bytes_read_share,
            }
        )
    sizes = {"context": size.context, "question_tokens": QUESTION_TOKENS, "new_tokens": _UNTIMED + steps}
    about = {"layers": layer_count(model.config), "options": options_of(config), "sampling": SAMPLING, **sizes}
    return {**about, "prefill_seconds": prefill_seconds, "rows": rows}


def table(result: dict[str, Any]) -> str:
    lines = [["questions", "cache, GB", "over one", "peak, GB", "first token, s", "ms a token", "with a processor"]]
    for row in result["rows"]:
        memory = f"{row['cache_bytes'] / 1e9:.2f}", f"{row['cache_bytes'] / result['rows'][0]['cache_bytes']:.2f}×"
        times = (f"{row[name]:.2f}" for name in ("first_token_seconds", "milliseconds", "with_processor_milliseconds"))
        lines.append(
            [str(row["questions"]), *memory, f"{row['peak_bytes'] / 1e9:.1f}" if row["peak_bytes"] else "", *times]
        )
    title = f"Questions on a document of {short(result['context'])}, with {result['new_tokens']} new tokens each."
    return f"{title} Its prefill takes {result['prefill_seconds']:.1f} s.\n{format_table(lines)}"
