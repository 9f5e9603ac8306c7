"""Starts each server in turn. On a checkpoint it is also compared with the first, which is vLLM's default."""

import shlex
import tempfile
from collections.abc import Iterator
from typing import Any

import torch

from sfi_compile import Config
from sfi_compile.bench.loops import SAMPLING
from sfi_compile.bench.models import ModelSource
from sfi_compile.bench.presets.fidelity import Case
from sfi_compile.bench.request import Request
from sfi_compile.bench.serving import fidelity, load
from sfi_compile.bench.serving.server import running
from sfi_compile.bench.sizes import Size, parse_sizes
from sfi_compile.bench.timing import progress
from sfi_compile.checks import check_choice
from sfi_compile.evaluation import plan
from sfi_compile.evaluation.results import options_of
from sfi_compile.instruments import check_vllm, choosing_flags, most_read_whole
from sfi_compile.models.config import layer_count
from sfi_compile.models.loading import save_for_random_weights

SERVERS = DENSE, DENSE_FP8, SFI, SFI_FP8 = "dense", "dense-fp8", "sfi", "sfi-fp8"
SIZES = "32x64000,128x1K,16x8K+4K"
_STEPS, _FORCED_STEPS, _WARM_UP_STEPS = 512, 256, 8


class Serving:
    """Checks all input before any server starts."""

    def __init__(
        self, request: Request, source: ModelSource, config: Config, text: str, sizes: list[Size], dtype: torch.dtype
    ) -> None:
        check_vllm()
        names = SERVERS if request.servers is None else [DENSE, *request.servers]
        for name in names:
            check_choice("server", name, SERVERS)
        if request.layers and not source.is_random:
            raise ValueError("vLLM loads a checkpoint whole, so --layers needs built-in shapes.")
        self._names, self._source = [name for name in SERVERS if name in names], source
        self._sizes, self._steps = sizes or parse_sizes(SIZES), request.steps or _STEPS
        if min(size.new_tokens or self._steps for size in self._sizes) < 2:
            raise ValueError("A time a token needs at least 2 new tokens.")
        (self._ids, trigger), self._cases = source.tokenize(text), list[Case]()
        self._length = max(size.context + (size.new_tokens or self._steps) for size in self._sizes)
        self._length = max(self._length, _WARM_UP_STEPS + 1)
        self._options = {name: value for name, value in options_of(config).items() if name != "compiler"}
        self._options["layout"] = "indexed"
        if source.is_random:
            self._options |= trigger
        elif request.tasks != "none":
            self._cases = self._cases_of(request, config, trigger["tokenizer"])
        source.check_length(self._length)
        self._choosing = choosing_flags(self._options)
        self._warm_up = Size(2, min(most_read_whole(config) + 1, self._length - _WARM_UP_STEPS), _WARM_UP_STEPS)
        self._user_flags, self._dtype = shlex.split(request.vllm_flags or ""), str(dtype).removeprefix("torch.")

    def _cases_of(self, request: Request, config: Config, tokenizer: Any) -> list[Case]:
        if "reasoning" in request.tasks:
            raise ValueError("The reasoning task is not served. Leave it out of --tasks.")
        sizes = self._sizes[0].context, min(self._steps, _FORCED_STEPS), None, request.samples, 0
        asked = plan.Request(self._source.name, request.text, request.code, request.tasks, *sizes)
        planned = plan.Plan(asked, self._source.config, tokenizer, [config], torch.device("cpu"))
        self._length = max(self._length, planned.positions_needed + 1)
        return [(document, trial) for document in planned.documents for trial in document.trials]

    def measure(self) -> Iterator[dict[str, Any]]:
        """The result so far, after each size."""
        setting = {"options": self._options, "sampling": SAMPLING, "vllm_flags": self._user_flags}
        result: dict[str, Any] = {"layers": layer_count(self._source.config), **setting, "servers": {}}
        dense: list[fidelity.Steps] = []
        with tempfile.TemporaryDirectory() as folder:
            for name in self._names:
                progress(f"vLLM, {name}")
                with running(self._flags(name, folder)) as server:
                    own: dict[str, Any] = {"capacity": server.capacity, "rows": []}
                    result["servers"][name] = own
                    load.measure(server, self._warm_up, self._ids, self._steps)
                    for size in self._sizes:
                        own["rows"].append(
                            {"context": size.context, **load.measure(server, size, self._ids, self._steps)}
                        )
                        yield result
                    if self._cases:
                        steps = fidelity.replay(server, self._cases, self._source.config.get_text_config().vocab_size)
                        dense = dense or steps
                        own["fidelity"] = {"tasks": fidelity.scores(self._cases, steps, dense), **server.shares()}
                        yield result

    def _flags(self, name: str, folder: str) -> list[str]:
        flags = [self._source.name, *fidelity.FLAGS * bool(self._cases)]
        if self._source.is_random:
            save_for_random_weights(self._source.config, self._length, folder)
            flags = [folder, "--load-format", "dummy", "--skip-tokenizer-init"]
        slots = max(size.batch for size in (self._warm_up, *self._sizes))
        flags += ["--dtype", self._dtype, "--max-model-len", str(self._length), "--max-num-seqs", str(slots)]
        flags += ["--kv-cache-dtype", "fp8"] * (name in (DENSE_FP8, SFI_FP8))
        return flags + self._choosing * (name in (SFI, SFI_FP8)) + self._user_flags
