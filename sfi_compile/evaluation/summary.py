"""Means, intervals and tables, from one record for each trial and policy."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from sfi_compile.evaluation.results import SHARES, share_cells, tabulate
from sfi_compile.evaluation.tasks import FORCED_TASKS, FREE_TASKS, REASONING

ALL_FREE = "all free-running"
_ORDER = (*FORCED_TASKS, REASONING, *FREE_TASKS, ALL_FREE)
_CONFIDENCE = 0.95
_HEADINGS = {"kl": "KL from dense", "top1": "same top token", "perplexity": "perplexity", "exact_match": "exact match"}
_FORMATS = {"kl": ".4f", "top1": ".1%", "perplexity": ".2f", "exact_match": ".0%"}


def summarise(records: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for record in records:
        for task in (record["task"], *[ALL_FREE] * ("correct" in record)):
            groups[task, record["policy"], str(record["budget"])].append(record)
    rows = [_summary_row(task, group) for (task, _, _), group in groups.items()]
    return sorted(rows, key=lambda row: _ORDER.index(row["task"]))


def _summary_row(task: str, group: list[dict[str, Any]]) -> dict[str, Any]:
    steps = [record["steps"] for record in group]
    row = {"task": task, "policy": group[0]["policy"], "budget": group[0]["budget"], "samples": len(group)}
    for share in SHARES:
        row[share] = sum(record[share] * record["steps"] for record in group) / sum(steps)
    if "correct" in group[0]:
        correct = sum(record["correct"] for record in group)
        return row | {"exact_match": {"mean": correct / len(group), "interval": wilson_interval(correct, len(group))}}

    def estimate(name: str, most: float = math.inf) -> dict[str, Any]:
        values = [record[name] for record in group]
        mean = statistics.fmean(values)
        if len(values) == 1:
            return {"mean": mean, "interval": None}
        margin = student_factor(len(values) - 1) * statistics.stdev(values) / len(values) ** 0.5
        return {"mean": mean, "interval": [max(mean - margin, 0), min(mean + margin, most)]}

    nll = estimate("nll", most=700)  # the most whose exponential is a float
    perplexity = {"mean": math.exp(nll["mean"]), "interval": nll["interval"] and list(map(math.exp, nll["interval"]))}
    return row | {"kl": estimate("kl"), "top1": estimate("top1", most=1), "perplexity": perplexity}


def wilson_interval(hits: int, count: int) -> list[float]:
    z = statistics.NormalDist().inv_cdf((1 + _CONFIDENCE) / 2)
    centre = (hits + z**2 / 2) / (count + z**2)
    margin = z * math.sqrt(hits * (count - hits) / count + z**2 / 4) / (count + z**2)
    return [0.0 if hits == 0 else centre - margin, 1.0 if hits == count else centre + margin]


def student_factor(freedom: int) -> float:
    """The |t| that holds `_CONFIDENCE` of Student's distribution. With t = √ν tan θ, θ's density is cos^(ν − 1)."""
    angles = torch.linspace(0, math.pi / 2, 2**16, dtype=torch.float64)
    shares = torch.cumulative_trapezoid(angles.cos() ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(numpy.interp(_CONFIDENCE, shares / shares[-1], angles[1:]))


def tables(rows: Sequence[dict[str, Any]]) -> str:
    """A teacher-forced and a free-running table for each budget."""
    parts = []
    for budget in {str(row["budget"]): row["budget"] for row in rows if row["budget"]}.values():
        sizes = ", ".join(f"{name} {count}" for name, count in budget.items())
        for title, score in (("Teacher-forced", "kl"), ("Free-running", "exact_match")):
            if shown := [_cells(row) for row in rows if row["budget"] in (None, budget) and score in row]:
                parts.append(tabulate(f"{title}: {sizes}", shown, name_columns=2))
    return "\n\n".join([*parts, f"In brackets: {_CONFIDENCE:.0%} intervals, where there are several samples."])


def _cells(row: dict[str, Any]) -> dict[str, str]:
    cells = {"task": row["task"], "policy": row["policy"]}
    for name in filter(row.get, _HEADINGS):
        mean, *ends = (format(each, _FORMATS[name]) for each in (row[name]["mean"], *(row[name]["interval"] or ())))
        cells[_HEADINGS[name]] = f"{mean} [{', '.join(ends)}]" if ends else mean
    return cells | share_cells(row) | {"n": str(row["samples"])}
