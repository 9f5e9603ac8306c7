"""The serving results as tables."""

import statistics
from typing import Any

from sfi_compile.bench.serving.run import DENSE, DENSE_FP8
from sfi_compile.bench.sizes import short
from sfi_compile.evaluation.results import format_table

_RUNS = {"decode": ("decoding alone", "decode_tokens_per_second"), "whole": ("with prefill", "tokens_per_second")}


def serving_table(results: dict[str, Any]) -> str:
    servers = results["serving"]["servers"]
    capacities = ", ".join(f"{name} {each['capacity']:,}" for name, each in servers.items())
    parts = [f"{results['model']}{' (random weights)' * results['random_weights']}. Cache, in tokens: {capacities}."]
    for index, first in enumerate(servers[DENSE]["rows"]):
        rows = {name: each["rows"][index] for name, each in servers.items()}
        title = f"{short(first['context'])} + {short(first['new_tokens'])} tokens"
        parts += [f"{title}, {what}\n{_speeds(rows, run, rate)}" for run, (what, rate) in _RUNS.items() if run in first]
    if "fidelity" in servers[DENSE]:
        parts.append(_fidelity({name: each["fidelity"]["tasks"] for name, each in servers.items()}))
        read = {name: each["fidelity"].get("bytes_read_share", 1) for name, each in servers.items()}
        if whole := [name for name in servers if name not in (DENSE, DENSE_FP8) and read[name] == 1]:
            parts[-1] += f"\nNothing was skipped by: {', '.join(whole)}. So this does not show SFI's fidelity."
    return "\n\n".join(parts)


def _speeds(rows: dict[str, Any], run: str, rate: str) -> str:
    baselines = [name for name in (DENSE, DENSE_FP8) if name in rows]
    times = ["first token, s", "ms a token", "99th percentile", "bytes read"]
    lines = [["", "requests", "tokens a second", *(f"over {name}" for name in baselines), *times]]
    for name, row in rows.items():
        own, read = row[run], row.get("bytes_read_share")
        cells = [str(row["requests"]), f"{own[rate]:,.0f}"]
        cells += [f"{own[rate] / rows[baseline][run][rate]:.2f}×" for baseline in baselines]
        cells.append(f"{own['median_first_token_milliseconds'] / 1000:.2f}")
        cells += [f"{own[f'{which}_token_milliseconds']:.2f}" for which in ("median", "p99")]
        lines.append([name, *cells, "" if read is None else f"{read:.1%}"])
    return format_table(lines)


def _fidelity(servers: dict[str, dict[str, Any]]) -> str:
    forced = [task for task, each in servers[DENSE].items() if "kl" in each]
    lines = [["", *(f"KL {task}" for task in forced), *["same top token"] * bool(forced), "recalled"]]
    for name, tasks in servers.items():
        cells = [f"{tasks[task]['kl']:.4f}" for task in forced]
        cells += [f"{statistics.fmean(tasks[task]['top1'] for task in forced):.1%}"] if forced else []
        free = [each for each in tasks.values() if "recall" in each]
        right, trials = sum(each["recall"] * each["trials"] for each in free), sum(each["trials"] for each in free)
        lines.append([name, *cells, f"{right:.0f} of {trials}"])
    return format_table(lines)
