"""`sfi bench --only one-liner`: a token in transformers' loop on the backend, beside one in `sfi_compile.generate`."""

import statistics
from dataclasses import replace
from typing import Any

from sfi_compile import Config
from sfi_compile.bench import loops
from sfi_compile.bench.pacing import Pacer
from sfi_compile.bench.timing import progress
from sfi_compile.bench.workload import Workload
from sfi_compile.evaluation.results import format_table, options_of
from sfi_compile.instruments import OwnLoop

_OWN, _ONE_LINER = "sfi_compile.generate", "one-liner"
_TURNS = 3


def measure(workload: Workload, config: Config, steps: int) -> dict[str, Any]:
    progress("the one-liner")
    context, loop = workload.context, OwnLoop(workload.model, workload.batch)
    loop.adopt(workload.tokens[:, :context].cpu(), workload.cache)
    text, triggered = workload.tokens[:, context:], replace(config, **workload.trigger_option)
    runs = {
        _OWN: lambda pacer: loops.time_own_loop(loop, text, triggered, pacer),
        _ONE_LINER: lambda pacer: loops.time_one_liner(workload, context, pacer, config),
    }
    rows = []
    for name, run in runs.items():
        timings = [run(Pacer(steps, workload.device)) for _ in range(_TURNS)]
        milliseconds = statistics.median(each.milliseconds for each in timings)
        rows.append({"name": name, "milliseconds": milliseconds, "bytes_read_share": timings[-1].bytes_read_share})
    sizes = {"batch": workload.batch, "context": context, "layers": len(workload.cache.layers), "timed_steps": steps}
    return {**sizes, "options": options_of(config), "sampling": loops.SAMPLING, "rows": rows}


def table(result: dict[str, Any]) -> str:
    rows, own = [["", "ms a token", f"over {_OWN}'s", "bytes read"]], result["rows"][0]["milliseconds"]
    for row in result["rows"]:
        time = row["milliseconds"]
        rows.append([row["name"], f"{time:.2f}", f"{time / own:.2f}×", f"{row['bytes_read_share']:.1%}"])
    return f"Batch {result['batch']} × {result['context']}\n{format_table(rows)}"
