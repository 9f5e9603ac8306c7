"""Means, intervals and tables, from one record for each trial and policy."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from sfi_compile.evaluation.inputs.tasks import FORCED_TASKS, FREE_TASKS, REASONING
from sfi_compile.evaluation.results import PREFILL_SHARE, SHARES, share_cells, tabulate

ALL_FREE = "all free-running"
_ORDER = {task: place for place, task in enumerate((*FORCED_TASKS, REASONING, *FREE_TASKS, ALL_FREE))}
_CONFIDENCE = 0.95
_COLUMNS = {
    "kl": ("KL from dense", ".4f"),
    "top1": ("same top token", ".1%"),
    "perplexity": ("perplexity", ".2f"),
    "identical": ("identical", ".0%"),
    "f1": ("word F1", ".1%"),
    "exact_match": ("exact match", ".0%"),
}
_DIFFERENCE = "points from dense"
Row = dict[str, Any]


def summarise(records: Sequence[Row]) -> list[Row]:
    groups = defaultdict(list)
    for record in records:
        for task in (record["task"], *[ALL_FREE] * ("correct" in record)):
            groups[task, record["policy"], str(record["budget"])].append(record)
    rows = [_summary_row(task, group) for (task, _, _), group in groups.items()]
    return sorted(rows, key=lambda row: 0 if "identical" in row else _ORDER[row["task"]])


def _summary_row(task: str, group: list[Row]) -> Row:
    def values(name: str) -> list[Any]:
        return [record[name] for record in group if name in record]

    row = {"task": task, "policy": group[0]["policy"], "budget": group[0]["budget"], "samples": len(group)}
    weights = [max(steps, 1) for steps in values("steps")]
    row |= {share: float(numpy.average(values(share), weights=weights)) for share in SHARES}
    row[PREFILL_SHARE] = statistics.fmean(values(PREFILL_SHARE) or [1])
    for name, key in (("correct", "exact_match"), ("identical", "identical")):
        if hits := values(name):
            row[key] = {"mean": sum(hits) / len(hits), "interval": wilson_interval(sum(hits), len(hits))}
    limits = {"kl": (0, math.inf), "kl_above_floor": (-math.inf, math.inf), "log_prob_gap": (0, math.inf)}
    limits |= {"top1": (0, 1), "f1": (0, 1), "difference": (-1, 1)}
    row |= {name: estimate(values(name), *ends) for name, ends in limits.items() if values(name)}
    if values("nll"):
        nll = estimate(values("nll"), 0, 700)  # the most whose exponential is a float
        row["perplexity"] = {
            "mean": math.exp(nll["mean"]),
            "interval": nll["interval"] and [*map(math.exp, nll["interval"])],
        }
    return row


def estimate(values: Sequence[float], least: float = -math.inf, most: float = math.inf) -> Row:
    """The mean, and Student's interval if there are several values."""
    mean = statistics.fmean(values)
    if len(values) == 1:
        return {"mean": mean, "interval": None}
    margin = student_factor(len(values) - 1) * statistics.stdev(values) / len(values) ** 0.5
    return {"mean": mean, "interval": [max(mean - margin, least), min(mean + margin, most)]}


def wilson_interval(hits: int, count: int) -> list[float]:
    z = statistics.NormalDist().inv_cdf((1 + _CONFIDENCE) / 2)
    centre = (hits + z**2 / 2) / (count + z**2)
    margin = z * math.sqrt(hits * (count - hits) / count + z**2 / 4) / (count + z**2)
    return [0.0 if hits == 0 else centre - margin, 1.0 if hits == count else centre + margin]


@functools.cache
def student_factor(freedom: int) -> float:
    """The |t| that holds `_CONFIDENCE` of Student's distribution. With t = √ν tan θ, θ's density is cos^(ν − 1)."""
    angles = torch.linspace(0, math.pi / 2, 2**16, dtype=torch.float64)
    shares = torch.cumulative_trapezoid(angles.cos() ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(numpy.interp(_CONFIDENCE, shares / shares[-1], angles[1:]))


def names_for(rows: Sequence[Row]) -> list[str]:
    """Each row's policy, with its budget where the rows have that policy at several."""
    budgets = defaultdict(set)
    for row in rows:
        budgets[row["policy"]].add(str(row["budget"]))
    sizes = "{policy} (selected {budget[selected]}, recent {budget[recent]})"
    return [sizes.format(**row) if len(budgets[row["policy"]]) > 1 else row["policy"] for row in rows]


def tables(rows: Sequence[Row]) -> str:
    parts, named = [], list(zip(names_for(rows), rows, strict=True))
    for title, score in (("Teacher-forced", "kl"), ("Free-running", "exact_match")):
        if shown := [_cells(name, row) for name, row in named if score in row]:
            order = [
                "task",
                "policy",
                *(heading for heading, _ in _COLUMNS.values()),
                _DIFFERENCE,
                *SHARES.values(),
                "prefill read",
                "n",
            ]
            blanks = {heading: "" for heading in order if any(heading in cells for cells in shown)}
            parts.append(tabulate(title, [blanks | cells for cells in shown], name_columns=2))
    return "\n\n".join([*parts, f"In brackets: {_CONFIDENCE:.0%} intervals, where there are several samples."])


def format_difference(score: Row) -> str:
    return format_score(score, "+.1f", 100)


def _cells(name: str, row: Row) -> dict[str, str]:
    cells = {"task": row["task"], "policy": name}
    # A greedy answer's perplexity says little.
    shown = (key for key in _COLUMNS if key in row and not (key == "perplexity" and "identical" in row))
    cells |= {_COLUMNS[key][0]: format_score(row[key], _COLUMNS[key][1]) for key in shown}
    if "difference" in row:
        cells[_DIFFERENCE] = format_difference(row["difference"])
    return cells | share_cells(row) | {"n": str(row["samples"])}


def format_score(score: Row, form: str, factor: float = 1) -> str:
    mean, *ends = (format(each * factor, form) for each in (score["mean"], *(score["interval"] or ())))
    return f"{mean} [{', '.join(ends)}]" if ends else mean
