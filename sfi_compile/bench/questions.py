"""Many questions on one document, through `sfi_compile.generate`: their memory and their time."""

import time
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from sfi_compile import Config, generate, report
from sfi_compile.bench.job import Job, short, text_rows
from sfi_compile.bench.timing import SAMPLING, idle_time, progress
from sfi_compile.evaluation.results import tabulate

_QUESTION_TOKENS = 32
_UNTIMED = 17  # first tokens, which end with a burst of steps


def measure(job: Job) -> Iterator[dict[str, Any]]:
    batch, context, _ = job.sizes("16x64K", "16x4K")[0]
    new_tokens = _UNTIMED + job.steps
    job.check_size(1, context + _QUESTION_TOKENS + new_tokens)
    model = job.load_model()
    document = text_rows(job.ids, 1, context)
    usual = {
        "options": job.config,
        "cache_dtype": job.flags.cache_dtype,
        "return_dict_in_generate": True,
        "progress": False,
        "eos_token_id": None,
        **SAMPLING,
    }
    start = idle_time(job.device)
    cache = generate(model, document, None, 0, **usual).cache
    result: dict[str, Any] = {"context": context, "question_tokens": _QUESTION_TOKENS, "new_tokens": new_tokens}
    result |= {"prefill_seconds": idle_time(job.device) - start, "rows": []}

    def ask(count: int, turn: int, **settings: Any) -> dict[str, Any]:
        prompts = torch.cat([document.expand(count, -1), text_rows(job.ids[turn + 1 :], count, _QUESTION_TOKENS)], 1)
        times: list[float] = []  # of the prompt, and of each token
        settings["streamer"] = SimpleNamespace(put=lambda ids: times.append(time.perf_counter()), end=lambda: None)
        output = generate(model, prompts, torch.ones_like(prompts), new_tokens, cache=cache, **usual | settings)
        row = {
            "questions": count,
            "reused_tokens": min(output.reused_tokens),
            "first_token_seconds": times[1] - times[0],
        }
        return row | {"milliseconds": (times[-1] - times[_UNTIMED]) / job.steps * 1000}

    for count in dict.fromkeys((1, batch)):
        progress(f"{count} × {_QUESTION_TOKENS} tokens on a document of {context}")
        ask(count, 0)  # which compiles
        if job.on_gpu:
            torch.cuda.reset_peak_memory_stats(job.device)
        with report() as counts:
            row = ask(count, 1)
        row["peak_bytes"] = torch.cuda.max_memory_allocated(job.device) if job.on_gpu else None
        row["with_processor_milliseconds"] = ask(count, 2, suppress_tokens=[0])["milliseconds"]
        dense = Config(preset="dense", compiler=job.config.compiler)
        row["tuned_dense_milliseconds"] = [ask(count, turn, options=dense) for turn in (3, 4)][-1]["milliseconds"]
        row["method"] = counts.method
        result["rows"].append(row | {"cache_bytes": cache.nbytes, "bytes_read_share": counts.bytes_read_share})
        yield result


def table(result: dict[str, Any]) -> str:
    lines = []
    for row in result["rows"]:
        line = {"questions": str(row["questions"]), "cache, GB": f"{row['cache_bytes'] / 1e9:.2f}"}
        line["over one"] = f"{row['cache_bytes'] / result['rows'][0]['cache_bytes']:.2f}×"
        line["peak, GB"] = f"{row['peak_bytes'] / 1e9:.1f}" if row["peak_bytes"] else ""
        line |= {"first token, s": f"{row['first_token_seconds']:.2f}", "ms a token": f"{row['milliseconds']:.2f}"}
        line["tuned dense"] = f"{row['tuned_dense_milliseconds']:.2f}"
        lines.append(line | {"with a processor": f"{row['with_processor_milliseconds']:.2f}"})
    title = f"Questions on a document of {short(result['context'])}, with {result['new_tokens']} new tokens each."
    return tabulate(f"{title} Its prefill takes {result['prefill_seconds']:.1f} s.", lines)
