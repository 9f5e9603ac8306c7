"""Teacher-forces `sfi eval`'s trials through a server, which tells only the likeliest tokens of each step."""

import math
import statistics
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sfi_compile.bench.presets.fidelity import Case
from sfi_compile.bench.serving.server import Server

LIKELIEST = 128
FLAGS = ["--enable-scale-out", "--enable-trace-replay", "--max-logprobs", str(LIKELIEST)]
_AT_ONCE = 16
_LEAST_REST = 1e-6  # what float32 logarithms can tell of 1 less a sum

Steps = list[dict[int, float]]  # for each token of a reply: the likeliest tokens' log-probabilities


def replay(server: Server, cases: list[Case], vocabulary: int) -> list[Steps]:
    def one(case: Case) -> Steps:
        document, trial = case
        forced = {"trace_decode_token_ids": trial.reply, "max_tokens": len(trial.reply), "ignore_eos": True}
        sampling = forced | {"logprobs": min(LIKELIEST, vocabulary), "detokenize": False}
        body = {"token_ids": document.tokens + trial.question, "sampling_params": sampling}
        steps = server.post("/inference/v1/generate", body)["choices"][0]["logprobs"]["content"]
        if [step["token_id"] for step in steps] != trial.reply:
            raise server.failure("did not follow the given reply")
        return [{each["token_id"]: each["logprob"] for each in step["top_logprobs"]} for step in steps]

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(one, cases))


def scores(cases: list[Case], ours: list[Steps], dense: list[Steps]) -> dict[str, dict[str, Any]]:
    """By task. A value is recalled if each of its tokens is the likeliest. A reply's first token is the prefill's."""
    records: dict[str, list[dict[str, float]]] = defaultdict(list)
    for (_, trial), own, reference in zip(cases, ours, dense, strict=True):
        if trial.blanks:
            places = [place for blank in trial.blanks for place in range(blank.start, blank.stop)]
            records[trial.task].append({"recall": all(_top(own[place]) == trial.reply[place] for place in places)})
        else:
            records[trial.task].append(_means([_compared(*step) for step in zip(own[1:], reference[1:], strict=True)]))
    return {task: {"trials": len(each), **_means(each)} for task, each in records.items()}


def _compared(ours: dict[int, float], dense: dict[int, float]) -> dict[str, float]:
    """The tokens that either leaves out count as one, which can only lower the KL."""
    pairs = [(dense[token], ours[token]) for token in dense.keys() & ours.keys()]
    rests = [max(1 - sum(math.exp(pair[side]) for pair in pairs), _LEAST_REST) for side in range(2)]
    kl = sum(math.exp(p) * (p - q) for p, q in pairs) + rests[0] * math.log(rests[0] / rests[1])
    return {"kl": kl, "top1": _top(ours) == _top(dense), "merged_mass": rests[0]}


def _top(step: dict[int, float]) -> int:
    return max(sorted(step), key=step.__getitem__)


def _means(records: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.fmean(each[name] for each in records) for name in records[0]}
