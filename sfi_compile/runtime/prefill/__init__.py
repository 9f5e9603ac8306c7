"""Sampled prefill, as every way in runs it: which of a prompt's queries are sampled, and the launches for them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sfi_compile.config import Config
from sfi_compile.kernels import kernels_for
from sfi_compile.kernels.attention import Attention, output_of
from sfi_compile.kernels.prefill import Chunks, constants
from sfi_compile.runtime.ops import made_current, without_autocast
from sfi_compile.runtime.prefill import tally

LEAST_PROMPT = 16384  # tokens. In a shorter one, the probes cost about what the sample spares.
DENSE_START, DENSE_END = 8192, 256  # of a prompt's positions
LEAST_CHUNKS = 3  # that a pass samples; fewer would leave most of a GPU idle
TOO_SHORT = "the prompt, or its new part, is too short to gain"
WANTS_EVERY_POSITION = "the request asks for results inside the prompt, such as log-probabilities or embeddings"
_MOST_SAMPLES = 128  # heads times chunks, in one launch. It bounds the scratch.
_SCRATCH_BYTES = 14  # of a sample, for each position: two shares, a weight, a slot and a log weight


class Span(NamedTuple):
    """The positions that one pass feeds of a row's prompt."""

    start: int
    stop: int
    prompt: int  # its whole length

    @property
    def sampled(self) -> range:
        """The chunks that gain from a sample, counted from `start`."""
        size, end = constants.CHUNK, self.prompt - DENSE_END
        stop = -((self.start - self.stop) // size) if self.stop <= end else (end - self.start) // size
        chunks = range(max(-((self.start - DENSE_START) // size), 0), stop)
        return chunks if self.prompt >= LEAST_PROMPT and len(chunks) >= LEAST_CHUNKS else range(0)

    @property
    def products(self) -> int:
        """The pairs of a query and a key, in dense attention."""
        return (self.stop - self.start) * (self.start + self.stop + 1) // 2


class Sampler(NamedTuple):
    """The options of sampled prefill."""

    sink: int
    limit: float

    @classmethod
    def of(cls, config: Config) -> "Sampler":
        return cls(config.sink, config.prefill_limit)

    def attend(self, attention: Attention, row: int, span: Span, layer: int) -> Tensor:
        """Causal attention for the span's queries [1, H * G, W, D], whose K and V the view's `row` holds already."""
        device, output = attention.query.device, output_of(attention)
        kernels, view = kernels_for(device), attention.view
        with made_current(device), without_autocast(device):
            for chunks in _launches(row, span, layer, max(_MOST_SAMPLES // view.keys.shape[1], 1)):
                own = slice(chunks.start - span.start, chunks.start - span.start + chunks.width)
                part, sample = replace(attention, query=attention.query[:, :, own], output=output[:, :, own]), None
                if chunks.sampled:
                    shares = kernels.probe(part, chunks, self.sink)
                    sample = kernels.draw_keys(shares, view, chunks, self.sink, self.limit, tally.spared_on(device))
                kernels.attend_chunks(part, chunks, sample)
        return output


def _launches(row: int, span: Span, layer: int, most: int) -> Iterator[Chunks]:
    """The dense start, then the sampled chunks. The dense end goes with the last of those, which hide its latency."""
    size, sampled = constants.CHUNK, span.sampled
    if sampled.start:
        yield Chunks(row, span.start, sampled.start * size, 0, layer)
    for first in sampled[::most]:
        start, count = span.start + first * size, min(most, sampled.stop - first)
        yield Chunks(row, start, span.stop - start if first + count == sampled.stop else count * size, count, layer)


def why_dense(config: Config, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why those options leave all prefill dense on such a model, if they do."""
    if config.prefill is not None:
        return None if config.prefill == "sampled" else "prefill='dense' was chosen"
    if config.method != "sampled":
        return f"the {config.method} method does not sample"
    if device.type != "cuda" or dtype.itemsize > 2 or torch.cuda.get_device_capability(device) < (8, 0):
        return "it is sampled only in 16 bits on a GPU from sm_80 on, unless prefill='sampled' is named"
    return None


def scratch_bytes(heads: int, longest: int) -> int:
    """About the most that a launch allocates."""
    return max(_MOST_SAMPLES, heads) * longest * _SCRATCH_BYTES
