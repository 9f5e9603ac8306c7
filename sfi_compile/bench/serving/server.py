"""A vLLM server in a process of its own, on loopback."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sfi_compile.instruments import serve_command

HOST, MODEL = "127.0.0.1", "served"
_LOG_SECONDS, _STOP_SECONDS = 0.5, 20
# Without the first two, vLLM looks for its own address on the network, and reports its use.
_ENVIRONMENT = {"VLLM_HOST_IP": HOST, "VLLM_NO_USAGE_STATS": "1", "VLLM_LOG_STATS_INTERVAL": str(_LOG_SECONDS)}
_ENVIRONMENT |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_LOGGING_LEVEL": "INFO"}
_SHARES = re.compile(r"SFI: (\d+) decode steps, slow share: ([\d.]+)%, bytes read share: ([\d.]+)%")
_ERROR = re.compile(r"\w*(?:Error|error): (?!.*root cause).+")  # its last error mostly points to the one before


class Server:
    def __init__(self, process: subprocess.Popen, port: int, log: Path) -> None:
        self.process, self.url, self._log, self._seen = process, f"http://{HOST}:{port}", log, 0
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    @property
    def capacity(self) -> int:
        """Of its cache, in tokens."""
        return int(re.findall(r"KV cache size: ([\d,]+) tokens", self.log)[-1].replace(",", ""))

    def shares(self) -> dict[str, float]:
        """Of SFI's steps since the last call, if there were any."""
        time.sleep(2 * _LOG_SECONDS)
        lines = [[float(number) for number in line] for line in _SHARES.findall(self.log)]
        lines, self._seen = lines[self._seen :], len(lines)
        steps, names = sum(line[0] for line in lines), ("slow_share", "bytes_read_share") if lines else ()
        return {name: sum(line[0] * line[1 + at] for line in lines) / steps / 100 for at, name in enumerate(names)}

    def post(self, path: str, body: dict[str, Any]) -> Any:
        request = urllib.request.Request(
            self.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        try:
            with self._opener.open(request) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise self.failure(f"refused a request: {error.read().decode(errors='replace')}") from None

    def wait(self) -> None:
        while self.process.poll() is None:
            with contextlib.suppress(OSError), self._opener.open(f"{self.url}/health"):
                return
            time.sleep(0.2)
        raise self.failure("did not start")

    def failure(self, what: str) -> ValueError:
        return ValueError("\n".join([f"vLLM {what}. Its log is in {self._log}.", *_ERROR.findall(self.log)[-1:]]))


@contextlib.contextmanager
def running(flags: list[str], command: list[str] | None = None) -> Iterator[Server]:
    """`flags` start with the model, and follow `command` or else `vllm serve`. A failure keeps the log."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    flags = [*flags, "--host", HOST, "--port", str(port), "--served-model-name", MODEL]
    with tempfile.NamedTemporaryFile(prefix="sfi-vllm-", suffix=".log", delete=False) as log:
        process = subprocess.Popen(
            [*command, *flags] if command else serve_command(flags),
            env=os.environ | _ENVIRONMENT, stdout=log, stderr=log, start_new_session=True,
        )  # fmt: skip
    try:
        (server := Server(process, port, Path(log.name))).wait()
        yield server
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        with contextlib.suppress(ProcessLookupError):  # its workers hold the GPU's memory
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    Path(log.name).unlink()
