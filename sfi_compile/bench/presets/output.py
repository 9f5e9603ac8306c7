"""The presets as tables, and as a plot of fidelity against time."""

import statistics
from pathlib import Path
from typing import Any

from sfi_compile.bench.sizes import Size
from sfi_compile.evaluation.fp8 import FP8
from sfi_compile.evaluation.results import format_table

_SHARES = {"slow": "slow_share", "KV read": "kv_read_share", "bytes read": "bytes_read_share", "memory": "state_share"}
_COLOURS = {"default": "C0", "fast": "C2", "classic": "C4", "paper": "C1", "custom": "C5"}
_LEAST_KL = 1e-5  # of the plot, whose axis is logarithmic


def presets_table(results: dict[str, Any]) -> str:
    parts = []
    for row in results["presets"]["rows"]:
        dense, tasks = row["tuned_dense_milliseconds"], list(next(iter(row["policies"].values())).get("tasks", ()))
        scores = [*(f"KL {task}" for task in tasks), *["same top token"] * bool(tasks)]
        lines = [["", "ms a token", "over tuned dense", "floor", *_SHARES, *scores]]
        for name, policy in row["policies"].items():
            cells = [""] * (3 + len(_SHARES))
            if time := policy.get("milliseconds"):
                cells = [f"{time:.2f}", f"{dense / time:.2f}×", f"{policy['floor_milliseconds']:.2f}"]
                cells += [f"{policy[key]:.1%}" for key in _SHARES.values()]
            if tasks and _skips_nothing(policy) and not row.get("eight_bit"):
                cells += ["-"] * len(scores)
            elif tasks:
                cells += [f"{policy['tasks'][task]['kl']:.4f}" for task in tasks]
                cells.append(f"{statistics.fmean(each['top1'] for each in policy['tasks'].values()):.1%}")
            lines.append([name, *cells])
        baseline = f"Tuned dense takes {dense:.2f} ms, and its floor is {row['dense_floor_milliseconds']:.2f}."
        parts.append(f"{_title(results, row)}. {baseline}\n{format_table(lines)}")
        if whole := [name for name, policy in row["policies"].items() if _skips_nothing(policy)]:
            parts[-1] += (
                f"\nNothing was skipped by: {', '.join(whole)}. So this does not show SFI's speed or fidelity there."
            )
    return "\n\n".join([*parts, "Memory is state, scratch and sketch, over the KV cache. No trips are seeded."])


def plot_presets(results: dict[str, Any], path: Path) -> None:
    """Of the first size, on a checkpoint."""
    from matplotlib.figure import Figure

    row, figure = results["presets"]["rows"][0], Figure(figsize=(7, 4.6), layout="constrained")
    axes = figure.add_subplot()
    for name, policy in row["policies"].items():
        kls = [max(each["kl"], _LEAST_KL) for each in policy["tasks"].values()]
        if name == FP8:
            axes.axhspan(min(kls), max(kls), color="C3", alpha=0.12, label=f"dense on an {FP8}")
            continue
        axes.plot([policy["milliseconds"]] * len(kls), kls, "-", marker=".", color=_COLOURS[name], alpha=0.6)
        label = f"{name}, which skipped nothing" if _skips_nothing(policy) else name
        axes.plot(policy["milliseconds"], max(kls), "o", color=_COLOURS[name], label=label)
    axes.axvline(row["tuned_dense_milliseconds"], color="black", linestyle=":", label="tuned dense")
    axes.set(xlabel="ms a token", ylabel="mean KL from dense, a dot for each task", yscale="log")
    axes.set_xlim(0, 1.08 * axes.dataLim.xmax)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"{_title(results, row)}\n{results['device']}, {results['dtype']}", fontsize="medium")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def _skips_nothing(policy: dict[str, Any]) -> bool:
    return policy.get("kv_read_share") == 1


def _title(results: dict[str, Any], row: dict[str, Any]) -> str:
    parts = results["model"] + " (random weights)" * results["random_weights"], Size(row["batch"], row["context"])
    return ", ".join(map(str, filter(None, (*parts, row.get("eight_bit")))))
