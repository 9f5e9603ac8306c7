"""A vLLM server in a process of its own, on loopback."""

import contextlib
import json
import os
import re
import socket
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from sfi_compile.evaluation.results import PREFILL_SHARE
from sfi_compile.instruments import PRIVATE_ENVIRONMENT, serve_command

HOST = "127.0.0.1"
MODEL = "served"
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
        """The open response."""
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        try:
            return self._opener.open(request)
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
