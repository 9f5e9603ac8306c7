"""The requests that time a server and teacher-force it."""

import json
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from sfi_compile.bench.job import Size, text_rows
from sfi_compile.bench.serving.server import MODEL, Server
from sfi_compile.bench.timing import SAMPLING
from sfi_compile.evaluation.inputs.trials import Case
from sfi_compile.evaluation.results import PREFILL_SHARE
from sfi_compile.evaluation.served import LogProbs
from sfi_compile.instruments import generate_load

_LIKELIEST = 128  # tokens of each step that a server tells
REPLAY_FLAGS = ["--enable-scale-out", "--enable-trace-replay", "--max-logprobs", str(_LIKELIEST)]
_AT_ONCE = 16  # replayed requests
_PAGE = 128  # tokens, in whole numbers of which a request may take the cache


def load_of(server: Server, ids: list[int], batch: int, context: int, new_tokens: int) -> Callable[[], Any]:
    """A run of vLLM's load generator, which sends all requests at once. Only a second run finds them cached."""
    body = {name: value for name, value in SAMPLING.items() if name != "do_sample"} | {"cache_salt": uuid.uuid4().hex}
    return partial(generate_load, server.url, MODEL, text_rows(ids, batch, context).tolist(), new_tokens, body)


def time_load(server: Server, size: Size, ids: list[int], steps: int) -> dict[str, Any]:
    """The speed on as many of the requests as fit in the cache."""
    new_tokens = size.new_tokens or steps
    batch = _fitting(server, size, new_tokens)
    return _timed(server, size, batch, new_tokens, load_of(server, ids, batch, size.context, new_tokens))


def time_replies(server: Server, size: Size, cases: list[Case]) -> dict[str, Any]:
    """The speed on given replies. Servers that wrote their own would soon differ in how many drafts stand."""
    new_tokens, salt = len(cases[0][1].reply), {"cache_salt": uuid.uuid4().hex}
    cases = cases[: _fitting(server, size, new_tokens)]

    def arrivals(case: Case) -> tuple[list[float], int]:
        with server.post("/inference/v1/generate", _forcing(case, temperature=0) | salt | {"stream": True}) as stream:
            chunks = [(time.perf_counter(), line[len(b"data:") :]) for line in stream if line.startswith(b"data: {")]
        counts = [
            sum(len(each["token_ids"] or ()) for each in json.loads(text).get("choices", ())) for _, text in chunks
        ]
        return [moment for (moment, _), count in zip(chunks, counts, strict=True) if count], sum(counts)

    def send() -> dict[str, Any]:
        """What the load generator would return."""
        start = time.perf_counter()
        with ThreadPoolExecutor(len(cases)) as pool:
            moments, counts = zip(*pool.map(arrivals, cases), strict=True)
        times = [np.array(each) - start for each in moments if each]
        result = {"latencies": [each[-1] for each in times], "ttfts": [each[0] for each in times]}
        totals = {"total_output_tokens": sum(counts), "failed": sum(count != new_tokens for count in counts)}
        return result | totals | {"itls": list(map(np.diff, times)), "duration": time.perf_counter() - start}

    return _timed(server, size, len(cases), new_tokens, send)


def _fitting(server: Server, size: Size, new_tokens: int) -> int:
    if not (batch := min(size.batch, server.capacity // _PAGE // ((size.context + new_tokens) // _PAGE + 1))):
        raise ValueError(f"No request of {size} fits in a cache of {server.capacity:,} tokens.")
    return batch


def _timed(server: Server, size: Size, batch: int, new_tokens: int, send: Callable[[], Any]) -> dict[str, Any]:
    server.shares()
    row = {"requests": batch, "new_tokens": new_tokens, "whole": _run(server, batch, new_tokens, send)}
    if not size.new_tokens:
        # Now the prompts are in the prefix cache, so all requests decode together from the start.
        whole = server.shares()
        row["decode"] = _run(server, batch, new_tokens, send)
        return row | server.shares() | {name: whole[name] for name in whole.keys() & {PREFILL_SHARE}}
    return row | server.shares()


def _run(server: Server, batch: int, new_tokens: int, send: Callable[[], Any]) -> dict[str, float]:
    before, result = server.rounds(), send()
    if result["total_output_tokens"] != batch * new_tokens:
        raise server.failure(f"failed {result['failed']} of {batch} requests")
    # vLLM merges the tokens that its front end has not yet sent.
    if 2 * sum(len(each) > 0 for each in result["itls"]) <= len(result["itls"]):
        raise ValueError(f"Replies of {new_tokens} tokens came in one piece, so no step was timed. Ask for more.")
    decoding = np.subtract(result["latencies"], result["ttfts"]) / (new_tokens - 1)
    median, slow = np.percentile(np.concatenate(result["itls"]), [50, 99]) * 1000
    figures = {
        "seconds": result["duration"],
        "tokens_per_second": batch * new_tokens / result["duration"],
        "decode_tokens_per_second": batch / np.median(decoding),
        "median_first_token_milliseconds": np.median(result["ttfts"]) * 1000,
        "median_token_milliseconds": median,
        "p99_token_milliseconds": slow,
    }
    rounds, accepted = server.rounds() - before
    figures |= {"tokens_per_round": 1 + accepted / rounds} if rounds else {}
    return {name: float(value) for name, value in figures.items()}


def _forcing(case: Case, **sampling: Any) -> dict[str, Any]:
    document, trial = case
    sampling |= {"trace_decode_token_ids": trial.reply, "max_tokens": len(trial.reply), "ignore_eos": True}
    return {"token_ids": document.tokens + trial.question, "sampling_params": sampling | {"detokenize": False}}


def replay(server: Server, cases: list[Case], vocabulary: int) -> list[LogProbs]:
    def one(case: Case) -> LogProbs:
        with server.post("/inference/v1/generate", _forcing(case, logprobs=min(_LIKELIEST, vocabulary))) as response:
            steps = json.load(response)["choices"][0]["logprobs"]["content"]
        if [step["token_id"] for step in steps] != case[1].reply:
            raise server.failure("did not follow the given reply")
        return [{each["token_id"]: each["logprob"] for each in step["top_logprobs"]} for step in steps]

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(one, cases))
