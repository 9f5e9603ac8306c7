"""From one record a trial and policy to means, intervals and tables."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from sfi_compile.evaluation.comparison import SHARES
from sfi_compile.evaluation.results import format_table
from sfi_compile.evaluation.tasks import FORCED_TASKS, FREE_TASKS, REASONING

ALL_FREE = "all free-running"
_ORDER = (*FORCED_TASKS, REASONING, *FREE_TASKS, ALL_FREE)
_CONFIDENCE = 0.95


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
    centre, margin = hits + z**2 / 2, z * math.sqrt(hits * (count - hits) / count + z**2 / 4)
    return [
        0.0 if hits == 0 else (centre - margin) / (count + z**2),
        1.0 if hits == count else (centre + margin) / (count + z**2),
    ]


def student_factor(freedom: int) -> float:
    """The |t| that holds `_CONFIDENCE` of Student's distribution. With t = √ν tan θ, θ's density is cos^(ν − 1)."""
    angles = torch.linspace(0, math.pi / 2, 2**16, dtype=torch.float64)
    shares = torch.cumulative_trapezoid(angles.cos() ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(numpy.interp(_CONFIDENCE, shares / shares[-1], angles[1:]))


def tables(rows: Sequence[dict[str, Any]]) -> str:
    """For each budget, a teacher-forced and a free-running table."""
    kinds = (
        (
            "Teacher-forced",
            {"kl": ("KL from dense", ".4f"), "top1": ("same top token", ".1%"), "perplexity": ("perplexity", ".2f")},
        ),
        ("Free-running", {"exact_match": ("exact match", ".0%")}),
    )
    parts = []
    for budget in {str(row["budget"]): row["budget"] for row in rows if row["budget"]}.values():
        for title, columns in kinds:
            shown = [row for row in rows if row["budget"] in (None, budget) and columns.keys() <= row.keys()]
            if shown:
                sizes = ", ".join(f"{name} {count}" for name, count in budget.items())
                parts.append(f"{title}: {sizes}\n{_table(shown, columns)}")
    return "\n\n".join([*parts, f"In brackets: {_CONFIDENCE:.0%} intervals, where there are several samples."])


def _table(rows: Sequence[dict[str, Any]], columns: dict[str, tuple[str, str]]) -> str:
    def cell(estimate: dict[str, Any], form: str) -> str:
        interval = " [{:{form}}, {:{form}}]".format(*estimate["interval"], form=form) if estimate["interval"] else ""
        return f"{estimate['mean']:{form}}{interval}"

    lines = [["task", "policy", *(heading for heading, _ in columns.values()), "slow", "KV read", "bytes read", "n"]]
    for row in rows:
        scores = [cell(row[name], form) for name, (_, form) in columns.items()]
        shares = [f"{row[name]:.1%}" for name in SHARES]
        lines.append([row["task"], row["policy"], *scores, *shares, str(row["samples"])])
    return format_table(lines, name_columns=2)
