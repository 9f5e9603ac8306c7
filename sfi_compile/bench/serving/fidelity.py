"""The fidelity of a server on `sfi eval`'s trials. It tells only the likeliest tokens of each step."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from sfi_compile.bench.serving.server import Server
from sfi_compile.evaluation.results import averaged, means_by_task
from sfi_compile.evaluation.scoring import kl_from_dense
from sfi_compile.evaluation.tasks import Case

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
    """The scores by task. A value is recalled if each token is the likeliest. A reply's first is the prefill's."""
    records = []
    for (_, trial), own, reference in zip(cases, ours, dense, strict=True):
        if trial.blanks:
            places = [place for blank in trial.blanks for place in range(blank.start, blank.stop)]
            means: dict[str, Any] = {"recall": all(_top(own[place]) == trial.reply[place] for place in places)}
        else:
            means = averaged([_compared(*step) for step in zip(own[1:], reference[1:], strict=True)])
        records.append({"task": trial.task, **means})
    return means_by_task(records, ("recall", "kl", "top1", "merged_mass"))


def _compared(ours: dict[int, float], dense: dict[int, float]) -> dict[str, float]:
    """One step's scores. The tokens that either leaves out count as one, which can only lower the KL."""
    tokens = dense.keys() & ours.keys()
    shared = torch.tensor([[step[token] for token in tokens] for step in (ours, dense)], dtype=torch.float64)
    rests = (1 - shared.exp().sum(1, keepdim=True)).clamp(min=_LEAST_REST)
    kl = kl_from_dense(*torch.cat([shared, rests.log()], 1))
    return {"kl": kl.item(), "top1": _top(ours) == _top(dense), "merged_mass": rests[1].item()}


def _top(step: dict[int, float]) -> int:
    return max(sorted(step), key=step.__getitem__)
