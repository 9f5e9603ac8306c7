"""A vLLM server in a process of its own, on loopback, and the requests that time it and teacher-force it."""

import contextlib
import json
import os
import re
import socket
import tempfile
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from sfi_compile.bench.job import Size
from sfi_compile.bench.timing import SAMPLING
from sfi_compile.evaluation.inputs.trials import Case
from sfi_compile.evaluation.results import PREFILL_SHARE
from sfi_compile.evaluation.served import LogProbs
from sfi_compile.instruments import PRIVATE_ENVIRONMENT, generate_load, serve_command

HOST = "127.0.0.1"
MODEL = "served"
_LIKELIEST = 128  # tokens of each step that a server tells
REPLAY_FLAGS = ["--enable-scale-out", "--enable-trace-replay", "--max-logprobs", str(_LIKELIEST)]
_AT_ONCE = 16  # replayed requests
_PAGE = 128  # tokens, in whole numbers of which a request may take the cache
_LOG_SECONDS = 0.5
_STOP_SECONDS = 20
_KILL_SECONDS = 3
_ENVIRONMENT = PRIVATE_ENVIRONMENT | {"VLLM_LOG_STATS_INTERVAL": str(_LOG_SECONDS), "VLLM_LOGGING_LEVEL": "INFO"}
_SHARES = re.compile(r"SFI: (\d+) decode steps, slow share: ([\d.]+)%, bytes read share: ([\d.]+)%")
_PREFILL_SHARE = re.compile(r"SFI: (\d+) prompt tokens at a mean context of (\d+), prefill read share: ([\d.]+)%")
_ERROR = re.compile(r"\w*(?:Error|error): (?!.*root cause).+")  # its last error mostly points to the one before


class Server:
    def __init__(self, process: psutil.Popen, port: int, log: Path) -> None:
        self.process = process
        self.url = f"http://{HOST}:{port}"
        self._log = log
        self._seen = 0  # of the log's characters
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    @property
    def capacity(self) -> int:
        """The size of its cache, in tokens."""
        return int(re.findall(r"KV cache size: ([\d,]+) tokens", self.log)[-1].replace(",", ""))

    @property
    def low_bit_dtype(self) -> str | None:
        return next(iter(re.findall(r"SFI keeps \d+ layers' cache as (\w+)", self.log)), None)

    def shares(self) -> dict[str, float]:
        """The shares of SFI's steps since the last call, if there were any."""
        time.sleep(2 * _LOG_SECONDS)
        new = self.log[self._seen :].rpartition("\n")[0]
        self._seen += len(new)
        lines = [[float(number) for number in line] for line in _SHARES.findall(new)]
        steps = sum(line[0] for line in lines)
        names = ("slow_share", "bytes_read_share") if lines else ()
        shares = {name: sum(line[0] * line[1 + at] for line in lines) / steps / 100 for at, name in enumerate(names)}
        if prefills := _PREFILL_SHARE.findall(new):
            tokens, contexts, percents = np.array(prefills, dtype=float).T
            shares[PREFILL_SHARE] = float(np.average(percents / 100, weights=tokens * contexts))
        return shares

    def rounds(self) -> np.ndarray:
        """The drafts that it has verified so far, and their accepted tokens."""
        text, names = self.get("/metrics"), ("drafts", "accepted_tokens")
        found = (re.findall(rf"^vllm:spec_decode_num_{name}_total\S* (\S+)", text, re.M) for name in names)
        return np.array([sum(map(float, each)) for each in found])

    def get(self, path: str) -> str:
        with self._opener.open(self.url + path) as response:
            return response.read().decode()

    def post(self, path: str, body: dict[str, Any]) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        try:
            with self._opener.open(request) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise self.failure(f"refused a request: {error.read().decode(errors='replace')}") from None

    def wait(self) -> None:
        while self.process.poll() is None:
            with contextlib.suppress(OSError):
                self.get("/health")
                return
            time.sleep(0.2)
        raise self.failure("did not start")

    def failure(self, what: str) -> ValueError:
        return ValueError("\n".join([f"vLLM {what}. Its log is in {self._log}.", *_ERROR.findall(self.log)[-1:]]))


@contextlib.contextmanager
def running(flags: list[str], command: list[str] | None = None) -> Iterator[Server]:
    """A server on `flags`, which start with the model and follow `command` or `vllm serve`. Failure keeps its log."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    flags = [*flags, "--host", HOST, "--port", str(port), "--served-model-name", MODEL]
    with tempfile.NamedTemporaryFile(prefix="sfi-vllm-", suffix=".log", delete=False) as log:
        command = [*command, *flags] if command else serve_command(flags)
        process = psutil.Popen(command, env=os.environ | _ENVIRONMENT, stdout=log, stderr=log)
    try:
        (server := Server(process, port, Path(log.name))).wait()
        yield server
    finally:
        stop(process)
    Path(log.name).unlink()


def stop(process: psutil.Popen) -> None:
    """Stops it and its workers, which hold the GPU's memory."""
    family = [process]
    with contextlib.suppress(psutil.NoSuchProcess):
        family += process.children(recursive=True)
        process.terminate()
        psutil.wait_procs([process], _STOP_SECONDS)
    for each in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    psutil.wait_procs(family, _KILL_SECONDS)


def time_load(server: Server, size: Size, prompts: list[list[int]], steps: int, **sampling: Any) -> dict[str, Any]:
    """The speed under vLLM's load generator, which sends at once as many of the prompts as fit in the cache."""
    new_tokens = size.new_tokens or steps
    if not (batch := min(size.batch, server.capacity // _PAGE // ((size.context + new_tokens) // _PAGE + 1))):
        raise ValueError(f"No request of {size} fits in a cache of {server.capacity:,} tokens.")
    prompts, body = prompts[:batch], {name: value for name, value in SAMPLING.items() if name != "do_sample"}
    body |= sampling | {"cache_salt": uuid.uuid4().hex}
    server.shares()
    row = {"requests": batch, "new_tokens": new_tokens, "whole": _run(server, prompts, new_tokens, body)}
    if not size.new_tokens:
        # Now the prompts are in the prefix cache, so all requests decode together from the start.
        whole = server.shares()
        row["decode"] = _run(server, prompts, new_tokens, body)
        return row | server.shares() | {name: whole[name] for name in whole.keys() & {PREFILL_SHARE}}
    return row | server.shares()


def _run(server: Server, prompts: list[list[int]], new_tokens: int, body: dict[str, Any]) -> dict[str, float]:
    before = server.rounds()
    result = generate_load(server.url, MODEL, prompts, new_tokens, body)
    if result["total_output_tokens"] != len(prompts) * new_tokens:
        raise server.failure(f"failed {result['failed']} of {len(prompts)} requests")
    decoding = np.subtract(result["latencies"], result["ttfts"]) / (new_tokens - 1)
    median, slow = np.percentile(np.concatenate(result["itls"]), [50, 99]) * 1000
    figures = {
        "seconds": result["duration"],
        "tokens_per_second": result["output_throughput"],
        "decode_tokens_per_second": len(prompts) / np.median(decoding),
        "median_first_token_milliseconds": np.median(result["ttfts"]) * 1000,
        "median_token_milliseconds": median,
        "p99_token_milliseconds": slow,
    }
    rounds, accepted = server.rounds() - before
    figures |= {"tokens_per_round": 1 + accepted / rounds} if rounds else {}
    return {name: float(value) for name, value in figures.items()}


def replay(server: Server, cases: list[Case], vocabulary: int) -> list[LogProbs]:
    def one(case: Case) -> LogProbs:
        document, trial = case
        forced = {"trace_decode_token_ids": trial.reply, "max_tokens": len(trial.reply), "ignore_eos": True}
        sampling = forced | {"logprobs": min(_LIKELIEST, vocabulary), "detokenize": False}
        body = {"token_ids": document.tokens + trial.question, "sampling_params": sampling}
        steps = server.post("/inference/v1/generate", body)["choices"][0]["logprobs"]["content"]
        if [step["token_id"] for step in steps] != trial.reply:
            raise server.failure("did not follow the given reply")
        return [{each["token_id"]: each["logprob"] for each in step["top_logprobs"]} for step in steps]

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(one, cases))
