"""Step costs from random weights, combined with the acceptance that a checkpoint showed at the same kept share."""

import json
from typing import Any

from sfi_compile.bench.exact.costs import HOST, VERIFY
from sfi_compile.bench.exact.tasks import Acceptance, pooled
from sfi_compile.bench.sizes import Size
from sfi_compile.bench.sweep import TUNED_DENSE
from sfi_compile.evaluation import texts
from sfi_compile.evaluation.results import format_table
from sfi_compile.instruments import DRAFT

_SHARE_TOLERANCE = 0.1  # relative


def read_acceptance(path: str) -> list[Acceptance]:
    text = texts.read_text(path)
    try:
        return pooled(json.loads(text)["exact"]["trials"])
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} is not the JSON of `sfi bench CHECKPOINT --only exact`.") from None


def project(row: dict[str, Any], measured: list[Acceptance]) -> list[dict[str, Any]]:
    """At the best fixed draft length, which may be 0."""
    times, projections = row["milliseconds"], []
    for each in measured:
        if abs(each.kept_share / row["kept_share"] - 1) <= _SHARE_TOLERANCE:
            options = [(times[TUNED_DENSE], 0, 1.0)]
            for steps in range(1, len(each.reach) + 1):
                tokens = 1 + sum(each.reach[:steps])
                cost = steps * times[DRAFT] + times[VERIFY] + times[HOST]
                options.append((cost / tokens, steps, tokens))
            best = zip(("milliseconds", "draft_steps", "tokens_per_round"), min(options), strict=True)
            projections.append({"task": each.task, **dict(best)})
    return projections


def table(result: dict[str, Any]) -> str:
    rows = [["batch × context", "task", "draft steps", "tokens a round", "ms", "over tuned dense"]]
    for row in result["costs"]:
        for each in row["projections"]:
            names = [str(Size(row["batch"], row["context"])), each["task"], str(each["draft_steps"])]
            speed_up = row["milliseconds"][TUNED_DENSE] / each["milliseconds"]
            rows.append([*names, f"{each['tokens_per_round']:.2f}", f"{each['milliseconds']:.2f}", f"{speed_up:.2f}×"])
    if len(rows) == 1:
        return "\n\nFor a projection, pass --acceptance with a checkpoint's JSON at the same kept share."
    return f"\n\nA projection, not a measurement, and without look-up drafts\n{format_table(rows, 2)}"
