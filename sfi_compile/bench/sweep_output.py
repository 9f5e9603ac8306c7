"""The sweep as a table and as a plot."""

from pathlib import Path
from typing import Any

from sfi_compile.bench.sizes import Size, short
from sfi_compile.bench.sweep import COLUMNS, FLOOR, PAPER, PLAIN, SFI, STATIC, TUNED_DENSE
from sfi_compile.evaluation.results import format_table

_STYLES = {
    FLOOR: ("0.6", ""),
    SFI: ("C0", "o"),
    PAPER: ("C1", "s"),
    TUNED_DENSE: ("black", "D"),
    STATIC: ("C2", "^"),
    PLAIN: ("C3", "v"),
}


def table(results: dict[str, Any]) -> str:
    sweep = results["sweep"]
    rows = [["batch × context", *COLUMNS, "over tuned dense", "over transformers", "slow share"]]
    for row in sweep["rows"]:
        times, shares = row["milliseconds"], row["slow_share"]
        fastest = min(filter(None, (times[PLAIN], times[STATIC])), default=None)
        speed_ups = [f"{time / times[SFI]:.2f}×" if time else "" for time in (times[TUNED_DENSE], fastest)]
        cells = [f"{times[name]:.2f}" if times[name] else "no memory" for name in COLUMNS]
        rows.append([_label(row), *cells, *speed_ups, f"{shares[SFI]:.1%} ({shares[PAPER]:.1%})"])
    headline = sweep["rows"][0]
    by_share = ", ".join(_at_share(each) for each in headline["by_slow_share"])
    lines = [
        f"Milliseconds a token, sampling included: {_subject(results)}, {sweep['layers']} layers",
        format_table(rows),
        "The speed-ups are SFI's, the second over transformers' faster column. In brackets, the paper preset's share.",
        f"The floor is the bytes that SFI must read, at {sweep['read_bytes_per_second'] / 1e9:.0f} GB/s.",
        f"{_label(headline)}: {by_share}.",
        f'{_label(headline)} through torch.compile(model, backend="sfi").generate: {_at_share(headline["one_liner"])}.',
    ]
    if whole := sweep.get("generation"):
        total = whole["prefill_seconds"] + whole["decode_seconds"]
        lines.append(
            f"{_label(whole)} new tokens at {whole['slow_share']:.1%} slow: prefill {whole['prefill_seconds']:.1f} s, "
            f"{total:.1f} s in all. The first call also compiles for {whole['compile_seconds']:.1f} s."
        )
    if prefill := sweep.get("prefill"):
        baselines = {"flash": prefill["flash_seconds"], "cuDNN": prefill["cudnn_seconds"]}
        ratios = [
            f"{prefill['seconds'] / time:.2f}× unmasked {name}'s time" for name, time in baselines.items() if time
        ]
        peak = [f"{prefill['peak_bytes'] / 1e9:.1f} GB at the peak"] if prefill["peak_bytes"] else []
        lines.append(
            f"Prefill of 1 × {short(prefill['context'])}: "
            + ", ".join([f"{prefill['seconds']:.1f} s", *ratios, *peak])
            + "."
        )
    return "\n".join(lines)


def plot(results: dict[str, Any], path: Path) -> None:
    """Throughput against context at the first row's batch size, and bars for the other rows."""
    from matplotlib.figure import Figure

    rows = results["sweep"]["rows"]
    line = [row for row in rows if row["batch"] == rows[0]["batch"] and not row["new_tokens"]]
    line = sorted(line, key=lambda row: row["context"]) if len(line) > 1 else []
    panels = [
        (draw, shown)
        for draw, shown in ((_draw_lines, line), (_draw_bars, [row for row in rows if row not in line]))
        if shown
    ]
    figure = Figure(figsize=(3 + 4 * len(panels), 4.6), layout="constrained")
    shares = [row["slow_share"][SFI] for row in rows]
    slow = " to ".join(dict.fromkeys(f"{share:.0%}" for share in (min(shares), max(shares))))
    title = f"{_subject(results)}, {results['device']}, {results['dtype']}; {slow} of heads slow"
    figure.suptitle(f"{title}\nThe labels are SFI's speed-up over tuned dense", fontsize="medium")
    for index, (draw, shown) in enumerate(panels):
        axes = figure.add_subplot(1, len(panels), index + 1)
        draw(axes, shown)
        axes.set_ylim(0, 1.08 * axes.dataLim.ymax)
        axes.set_ylabel("tokens a second, all rows")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3 * len(panels), frameon=False
    )
    figure.savefig(path, dpi=110)


def _draw_lines(axes: Any, rows: list[dict[str, Any]]) -> None:
    contexts = [row["context"] for row in rows]
    for order, (name, (colour, marker)) in enumerate(_STYLES.items()):
        rates = [_throughput(row, name) for row in rows]
        style = ":" if name == FLOOR else "-"
        axes.plot(contexts, rates, style, color=colour, marker=marker, label=name, zorder=10 - order)
    for row in rows:
        _mark_speed_up(axes, row, row["context"])
    axes.set_xscale("log", base=2)
    axes.set_xticks(contexts, map(short, contexts))
    axes.set_xlabel(f"context, at batch {rows[0]['batch']}")


def _draw_bars(axes: Any, rows: list[dict[str, Any]]) -> None:
    width = 1 / (len(_STYLES) + 1)
    for order, (name, (colour, _)) in enumerate(_STYLES.items()):
        places = [place + (order + 0.5 - len(_STYLES) / 2) * width for place in range(len(rows))]
        axes.bar(places, [_throughput(row, name) for row in rows], width, color=colour, label=name)
        for place, row in zip(places, rows if name == SFI else (), strict=False):
            _mark_speed_up(axes, row, place + width / 2)
    axes.set_xticks(range(len(rows)), map(_label, rows))
    axes.set_xlabel("batch × context (+ new tokens)")


def _mark_speed_up(axes: Any, row: dict[str, Any], place: float) -> None:
    text = f"{row['milliseconds'][TUNED_DENSE] / row['milliseconds'][SFI]:.2f}×"
    axes.annotate(text, (place, _throughput(row, SFI)), (0, 7), textcoords="offset points", ha="center", color="C0")


def _throughput(row: dict[str, Any], name: str) -> float:
    return row["batch"] * 1000 / (row["milliseconds"][name] or float("nan"))


def _subject(results: dict[str, Any]) -> str:
    return f"{results['model']} ({'random' if results['random_weights'] else 'real'} weights)"


def _label(row: dict[str, Any]) -> str:
    return str(Size(row["batch"], row["context"], row["new_tokens"]))


def _at_share(timing: dict[str, float]) -> str:
    return f"{timing['milliseconds']:.2f} ms at {timing['slow_share']:.1%} slow"
