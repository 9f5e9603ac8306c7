"""What a run of `sfi eval` comes to: whether each policy is faithful, how fast it is, and which to use."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from sfi_compile.config import MODEL_DTYPE
from sfi_compile.evaluation.policies import DENSE, FLOOR, FP8, Policy
from sfi_compile.evaluation.summary import estimate, format_difference, format_score, names_for

BOUND = 0.005  # of a task's mean KL above the rounding floor
WITHIN, OVER, TOO_SMALL, SKIPS_NOTHING = "within", "over", "too small", "skips nothing"
PAYS = 1.1  # times as fast as tuned dense
_LEAST_STEPS = 256  # scored ones, in all
_WORTH_ANOTHER = 1.05  # times as fast as a policy that comes earlier, and so errs less
Row = dict[str, Any]


def judge(results: dict[str, Any], policies: Sequence[Policy], bound: float) -> dict[str, Any]:
    rows = [policy.label | _fidelity(results["trials"], policy, bound) for policy in policies]
    for row in rows if "timing" in results else ():
        row |= _speed(results["timing"], row)
    best = None
    for row in (row for row in rows if row["outcome"] == WITHIN and row.get("pays_from", True)):
        if best is None or row.get("speed_up", 0) > _WORTH_ANOTHER * best.get("speed_up", 0):
            best = row
    return {"bound": bound, "policies": rows, "suggested": best and _label_of(best)}


def _label_of(row: Row) -> Row:
    return {"policy": row["policy"], "budget": row["budget"]}


def _fidelity(trials: list[Row], policy: Policy, bound: float) -> Row:
    """Only trials in which something was skipped count, or many short prompts would hide the error on a few long."""
    own = [each for each in trials if _label_of(each) == policy.label]
    yardsticks = {
        name: iter([each for each in trials if each["policy"] == name and "kl" in each]) for name in (FLOOR, FP8)
    }
    by_task: dict[str, list[Row]] = defaultdict(list)
    for record in (each for each in own if "kl" in each):
        beside = {name: next(records, {}).get("kl") for name, records in yardsticks.items()}
        if record["skips"]:
            by_task[record["task"]].append(record | beside)
    row: Row = {"trials": len(own), "skipping_trials": sum(each["skips"] for each in own)}
    row["cache_dtype"] = own[0].get("cache_dtype", MODEL_DTYPE)
    for name in ("f1", "correct"):
        if differences := [each["difference"] for each in own if name in each]:
            row[f"{name}_difference"] = estimate(differences, -1, 1) | {"count": len(differences)}
    floor = [each for each in trials if each["policy"] == FLOOR]
    for key, records in (("identical", own), ("floor_identical", floor)):
        if identical := [each["identical"] for each in records if "identical" in each]:
            row[key] = statistics.fmean(identical)
    if not by_task:
        return row | {"outcome": TOO_SMALL if row["skipping_trials"] else SKIPS_NOTHING}

    above = {task: estimate([each["kl_above_floor"] for each in records]) for task, records in by_task.items()}
    worst = max(above, key=lambda task: above[task]["mean"])
    steps = sum(each["steps"] - each.get("unscored_steps", 0) for each in itertools.chain(*by_task.values()))
    is_sure = {task: each["interval"] and each["interval"][1] <= bound for task, each in above.items()}
    row["undecided"] = [task for task in above if steps < _LEAST_STEPS or not is_sure[task]]
    row["outcome"] = OVER if above[worst]["mean"] > bound else TOO_SMALL if row["undecided"] else WITHIN
    row |= {"worst_task": worst, "kl_above_floor": above[worst]}
    for key, name in (("kl", "kl"), ("floor_kl", FLOOR), ("fp8_kl", FP8)):
        values = [each[name] for each in by_task[worst]]
        row[key] = None if None in values else statistics.fmean(values)
    return row


def _timed(timing: Row, label: Row) -> tuple[Row, Row]:
    """The policy's figures, and dense's."""
    own, dense = (
        next(each for each in timing["policies"] if _label_of(each) == one) for one in (label, Policy(DENSE).label)
    )
    return own, dense


def _speed(timing: Row, row: Row) -> Row:
    own, dense = _timed(timing, _label_of(row))
    ratios = [theirs / ours for ours, theirs in zip(own["milliseconds"], dense["milliseconds"], strict=True)]
    paying = len(list(itertools.takewhile(lambda ratio: ratio >= PAYS, ratios)))
    return {
        "speed_up": ratios[0],
        "pays_from": timing["contexts"][paying - 1] if paying and row["skipping_trials"] else None,
    }


def text(results: dict[str, Any]) -> str:
    verdict = results["verdict"]
    names = names_for(verdict["policies"])
    parts = [f"The bound is a KL of {verdict['bound']:g} above the rounding floor, on every task."]
    for name, row in zip(names, verdict["policies"], strict=True):
        name += "" if row["cache_dtype"] == MODEL_DTYPE else f", on a {row['cache_dtype']} cache"
        lines = [f"{name}: {_outcome(row, results)}", *_error_lines(row)]
        lines += _speed_lines(row, results["timing"]) if "timing" in results else ()
        parts.append("\n  ".join(lines))
    return "\n\n".join([*parts, _suggestion(results, names)])


def _outcome(row: Row, results: dict[str, Any]) -> str:
    if row["outcome"] == SKIPS_NOTHING:
        reasons = sorted(set(results["dense_layers"].values()))
        why = f"Every layer stays dense: {'; '.join(reasons)}." if reasons and not results["rewritten_layers"] else None
        advice = "Use longer prompts" if results.get("prompts") else "Raise --context"
        return f"it skipped nothing, so this run says nothing about SFI. {why or f'{advice}, or lower --selected.'}"
    if "kl" not in row:
        return "this run cannot tell, since the bound needs a teacher-forced task."
    if row["outcome"] == TOO_SMALL:
        advice = "Add long prompts." if results.get("prompts") else "Raise --samples or --steps."
        return f"the run is too small to tell, on {', '.join(row['undecided'])}. {advice}"
    return "within the bound." if row["outcome"] == WITHIN else "OVER the bound."


def _error_lines(row: Row) -> Iterator[str]:
    if "kl" in row:
        above = format_score(row["kl_above_floor"], ".4f")
        yield f"Its worst task is {row['worst_task']}, with a KL of {above} above the floor."
        fp8 = "" if row["fp8_kl"] is None else f", and an FP8 cache has {row['fp8_kl']:.4f}"
        yield f"There its KL from dense is {row['kl']:.4f}. The floor is {row['floor_kl']:.4f}{fp8}."
    if "identical" in row:
        floor = f"{row['floor_identical']:.0%} at the floor"
        yield f"{row['identical']:.0%} of its answers are identical to dense's, beside {floor}."
    for name, title in (("f1_difference", "Word F1"), ("correct_difference", "Exact match")):
        if name in row:
            yield f"{title}, in points from dense: {format_difference(row[name])}, over {row[name]['count']} answers."
    if 0 < row["skipping_trials"] < row["trials"]:
        yield f"It skipped something in {row['skipping_trials']} of {row['trials']} trials. Only their KL is judged."


def _speed_lines(row: Row, timing: Row) -> Iterator[str]:
    own, dense = _timed(timing, _label_of(row))
    context = timing["contexts"][0]
    times = (f"{each['first_token_seconds']:.2f} s" for each in (own, dense))
    yield "At {:,} tokens, a request's first token takes {} (dense: {}).".format(context, *times)
    baseline = f"{timing['baseline']}: {dense['milliseconds'][0]:.2f} ms"
    speed = f"{own['milliseconds'][0]:.2f} ms ({baseline}), which is {row['speed_up']:.2f}× as fast"
    yield f"At batch {timing['batch']}, each further token takes {speed}."
    if own["cache_bytes"]:
        sizes = (f"{each['cache_bytes'] / 1e6:,.0f} MB" for each in (own, dense))
        yield "A request's cache takes {} (dense: {}).".format(*sizes)
    if row["pays_from"]:
        yield f"It pays, by {PAYS:g}× or more, from a context of about {row['pays_from']:,}."
    else:
        yield f"It does not pay at this batch and a context of {context:,}."


def _suggestion(results: dict[str, Any], names: list[str]) -> str:
    rows, suggested = results["verdict"]["policies"], results["verdict"]["suggested"]
    outcomes = {row["outcome"] for row in rows}
    if suggested:
        name = next(name for name, row in zip(names, rows, strict=True) if _label_of(row) == suggested)
        return f"Suggested: {name}." + " Its speed was not measured." * ("timing" not in results)
    if WITHIN in outcomes:
        return "Suggested: dense, since nothing within the bound pays here. SFI gains with the context and the batch."
    if OVER in outcomes and TOO_SMALL not in outcomes:
        return "Suggested: a larger --selected, --prefill dense or exact mode. Nothing that skips is within the bound."
    return "No suggestion, since this run cannot tell."
