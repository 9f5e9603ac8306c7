"""Clocks: for any work, for a kernel, and for a decode step with its sampling, in our loop or in transformers'."""

import logging
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sfi_compile import Config, report
from sfi_compile.config import MODEL_DTYPE
from sfi_compile.evaluation.results import SHARES
from sfi_compile.instruments import Attention, Hooks, OwnLoop, Settings

log = logging.getLogger("sfi_compile.bench")
_REPEATS = 9
_READ_TRIES = 5
_CALLS_PER_GRAPH = 4
_SETTLING_GRAPHS = 12
_SETTLING_CALLS = 100
SAMPLING: dict[str, Any] = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}  # Qwen3's own
DENSE_STEPS = 32  # dense steps all cost the same, so a few are enough
_WARM_UP_STEPS = 4
SPARE_POSITIONS = _WARM_UP_STEPS + 2  # that a run needs beside its timed steps
_PREFERENCE = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
Timing = dict[str, float]  # a step's `milliseconds`, and the report's shares


def progress(name: str) -> None:
    log.info("Timing %s...", name)


def idle_time(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def wall_seconds(work: Callable[[], object], device: torch.device) -> float:
    """The time from an idle device to an idle device, so the host's share counts."""
    start = idle_time(device)
    work()
    return idle_time(device) - start


def kernel_seconds(work: Callable[[], object], device: torch.device) -> float:
    """The median over repeats. On a GPU they are CUDA graph replays, which leaves out Python and launch costs."""
    work()
    if device.type != "cuda":
        return statistics.median(wall_seconds(work, device) for _ in range(_REPEATS))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_CALLS_PER_GRAPH):
            work()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPEATS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize(device)
    milliseconds = statistics.median(start.elapsed_time(end) for start, end in zip(events, events[1:], strict=False))
    return milliseconds / 1000 / _CALLS_PER_GRAPH


def read_rate(device: torch.device) -> float:
    """Bytes a second, at best, in a sum over a buffer that no cache holds."""
    buffer = torch.rand(2**29 if device.type == "cuda" else 2**26, device=device)
    return buffer.nbytes / min(kernel_seconds(buffer.sum, device) for _ in range(_READ_TRIES))


def settle_graph_launches(device: torch.device) -> None:
    """Uses up a process's first CUDA graphs, which launch kernels sooner and would favour what is timed first."""
    if device.type != "cuda":
        return
    scrap = torch.zeros(1, device=device)
    for _ in range(_SETTLING_GRAPHS):
        kernel_seconds(lambda: [scrap.add_(1) for _ in range(_SETTLING_CALLS)], device)


class Pacer:
    """A clock inside a loop, which waits for the device only before the first timed step and after the last."""

    timing: Timing

    def __init__(self, steps: int, device: torch.device) -> None:
        self.step = -1
        self._steps = steps
        self._device = device
        self._counting = ExitStack()

    def before_step(self) -> None:
        self.step += 1
        if self.step == _WARM_UP_STEPS:
            self._counts = self._counting.enter_context(report())
            self._start = idle_time(self._device)
        if self.step == _WARM_UP_STEPS + self._steps:
            self.timing = {"milliseconds": (idle_time(self._device) - self._start) / self._steps * 1000}
            self._counting.close()
            self.timing |= {name: getattr(self._counts, name) for name in SHARES}


def time_own_loop(loop: OwnLoop, text: Tensor, config: Config, steps: int, attend: Any = None) -> Timing:
    """A timing in which each step samples a token, and is then fed that of `text` [B, T], on the device."""
    pacer = Pacer(steps, text.device)

    def pace(tokens: Tensor) -> None:
        pacer.before_step()
        tokens.copy_(text[:, pacer.step, None])

    settings = Settings(max_new_tokens=steps + SPARE_POSITIONS, seed=0, **SAMPLING)
    list(loop.decode(config, settings, Hooks(before_step=pace, attend=attend)))
    return pacer.timing


def time_tuned_dense(loop: OwnLoop, text: Tensor, steps: int) -> Timing:
    """The timing of the same loop with the faster dense attention: our kernel, or SDPA, which takes no codes."""
    kernels = [None, _sdpa_over(loop.ids.shape[1])] if loop.cache_dtype == MODEL_DTYPE else [None]
    timings = [time_own_loop(loop, text, loop.dense, steps, attend) for attend in kernels]
    return min(timings, key=lambda timing: timing["milliseconds"])


def tuned_dense_for_reply(loop: OwnLoop, new_tokens: int) -> float:
    """Its milliseconds a token after the loop's prompts, which have room for so many more."""
    text = loop.ids[:, -1:].expand(-1, new_tokens).to(loop.decoder.device)
    return time_tuned_dense(loop, text, min(DENSE_STEPS, new_tokens - SPARE_POSITIONS))["milliseconds"]


def time_transformers_loop(model: Any, prompt: Tensor, cache: dict[str, Any], steps: int) -> Timing:
    """A timing of `model.generate`, whose `cache` keyword holds all of the prompt but its last token.

    It is fed its own tokens, since with a logits processor the loop would wait for each.
    """
    pacer = Pacer(steps, prompt.device)

    def pace(ids: Tensor) -> None:
        if ids.dim() == 1:  # not the prompt
            pacer.before_step()

    ends = {"eos_token_id": model.get_input_embeddings().num_embeddings, "pad_token_id": 0}
    settings = {"max_new_tokens": steps + SPARE_POSITIONS, "streamer": SimpleNamespace(put=pace, end=lambda: None)}
    model.generate(
        prompt, attention_mask=torch.ones_like(prompt), use_cache=True, **ends, **settings, **SAMPLING, **cache
    )
    return pacer.timing


def _sdpa_over(length: int) -> Callable[..., Tensor]:
    """Attention of a fixed length, as a CUDA graph needs. It leaves out the newest few, in the baseline's favour."""

    def attend(attention: Attention, batch: Any) -> Tensor:
        query = attention.query
        keys, values = (cache[:, :, :length] for cache in (attention.view.keys, attention.view.values))
        if keys.data_ptr() == values.data_ptr():  # a latent store, which is too wide for SDPA's fast kernels
            weights = (query[:, :, 0] * attention.scale @ keys[:, 0].mT).softmax(2)
            return (weights @ values[:, 0])[:, :, None]
        if keys.is_cpu:  # where it is faster if a group's queries pose as tokens of one head
            query = query[:, :, 0].unflatten(1, (keys.shape[1], -1))
            return F.scaled_dot_product_attention(query, keys, values, scale=attention.scale).flatten(1, 2)[:, :, None]
        with sdpa_kernel(_PREFERENCE, set_priority=True):
            output = F.scaled_dot_product_attention(query, keys, values, scale=attention.scale, enable_gqa=True)
        return output.to(query.dtype).contiguous()

    return attend
