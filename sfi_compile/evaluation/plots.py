"""The two plots. They use matplotlib's objects and not pyplot, so they need no display."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from sfi_compile.evaluation.comparison import DENSE
from sfi_compile.evaluation.fp8 import FP8
from sfi_compile.evaluation.summary import ALL_FREE

_STYLES = {"paper": ("C1", "s"), "window": ("C7", "^"), FP8: ("C3", "D"), DENSE: ("black", "*")}
_OUR_STYLE = ("C0", "o")
_LEAST_KL = 0.001  # the axis is linear below this, so that it can show 0
_DPI = 110


def plot_quality(results: dict[str, Any], path: Path) -> None:
    """A panel a task. Each policy is a line through its budgets, those of equal read share included."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    panels: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for row in results["summary"]:
        if row["task"] == ALL_FREE or ("kl" in row and row["policy"] != DENSE):
            panels[row["task"]][row["policy"].partition(",")[0]].append(row)
    columns = min(len(panels), 3)
    figure = Figure(figsize=(4 * columns, 3.2 * math.ceil(len(panels) / columns) + 0.4), layout="constrained")
    figure.suptitle(f"{results['model']}\ncontext {results['context']}, 95% intervals", fontsize="medium")
    for index, (task, policies) in enumerate(panels.items()):
        axes = figure.add_subplot(math.ceil(len(panels) / columns), columns, index + 1)
        for policy, rows in policies.items():
            rows.sort(key=lambda row: row["bytes_read_share"])
            scores = [row.get("kl") or row["exact_match"] for row in rows]
            shares, (colour, marker) = [row["bytes_read_share"] for row in rows], _STYLES.get(policy, _OUR_STYLE)
            axes.plot(shares, [score["mean"] for score in scores], color=colour, marker=marker, label=policy)
            for share, score in zip(shares, scores, strict=True):
                if score["interval"]:
                    axes.vlines(share, *score["interval"], color=colour, alpha=0.35)
        axes.set(title=task, xlabel="share of bytes read")
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        if task == ALL_FREE:
            axes.set(ylabel="exact match (higher is better)", ylim=(-0.03, 1.03))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        else:
            axes.set_yscale("symlog", linthresh=_LEAST_KL, linscale=0.5)
            axes.set(ylabel="KL from dense (lower is better)", ylim=(0, max(1.5 * axes.dataLim.ymax, 10 * _LEAST_KL)))
            axes.yaxis.set_major_formatter("{x:g}")
        axes.set_xlim(0, 1.08 * axes.dataLim.xmax)
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=_DPI)


def plot_retention(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    boundaries, policies = results["retention"]["boundaries"], results["retention"]["policies"]
    figure = Figure(figsize=(12, 2.6 * len(policies) + 0.8), layout="constrained")
    figure.suptitle(f"{results['model']}: attention that the last selection still holds, on prose", fontsize="medium")
    for axes, (policy, series) in zip(figure.subplots(len(policies), sharex=True), policies.items(), strict=True):
        steps = range(1, len(series["mean"]) + 1)
        marked = [step + 1 for step, flag in enumerate(boundaries) if flag]
        axes.vlines(marked, 0, 1, color="C3", linestyle=":", linewidth=1, label="boundary token")
        axes.bar(steps, series["slow_share"], color="0.85", label="heads that went slow")
        axes.plot(steps, series["mean"], color="C0", label="mean over query heads")
        axes.plot(steps, series["worst_tenth"], color="C1", label="mean over the worst tenth")
        axes.set(title=policy, ylim=(0, 1.02))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("decode step")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, fontsize="small")
    figure.savefig(path, dpi=_DPI)
