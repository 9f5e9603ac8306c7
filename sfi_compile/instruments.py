"""All that `bench`, `evaluation` and `cli` use of the library, beside its public interface and `models`. Not public."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sfi_compile.config import Config
from sfi_compile.decode.engine.drivers import driver_for
from sfi_compile.decode.engine.kinds import sketched_stores
from sfi_compile.decode.engine.loop import Hooks, Loop
from sfi_compile.decode.engine.transcript import Column
from sfi_compile.decode.monitor import Monitor
from sfi_compile.decode.prefill.feed import Prefill
from sfi_compile.decode.prefill.fp8 import cache_for
from sfi_compile.decode.prompts import Prompt
from sfi_compile.decode.request import Request
from sfi_compile.decode.settings import Settings
from sfi_compile.integrations.vllm import PRIVATE_ENVIRONMENT, choosing_flags, serve_command
from sfi_compile.integrations.vllm import check_version as check_vllm
from sfi_compile.kernels import kernels_for
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.step import Batch, Shape, capacity_for
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.sampled import empty_sketch
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.hf_generate.rules import Rules
from sfi_compile.runtime import state
from sfi_compile.runtime.boundaries import is_boundary
from sfi_compile.runtime.counters import Counts
from sfi_compile.runtime.methods import Method
from sfi_compile.runtime.room import check_memory

__all__ = [
    "Hooks", "Settings", "empty_sketch", "Batch", "Attention", "KVView", "kernels_for", "check_memory", "is_boundary",
    "check_vllm", "choosing_flags", "serve_command", "PRIVATE_ENVIRONMENT",
]  # fmt: skip
TakeStep = Callable[[list[int]], Tensor]  # from a token for each row, to the next ones' logits [B, V]


def generate_load(*arguments: Any) -> Any:
    from sfi_compile.integrations.vllm import private  # which needs vLLM

    return private.generate_load(*arguments)


def budget_of(config: Config) -> int:
    return config.sink + config.selected + config.recent


def most_read_whole(config: Config) -> int:
    """The longest context of which SFI leaves nothing out."""
    return state.budget_of(config).most_read_whole


class OwnLoop:
    """The loop of `sfi_compile.generate`, on prompts that can be decoded from again and again."""

    state_share: float  # of the last run's state, scratch and sketches, over the cache's bytes
    draft_bytes: int  # of its drafts' weights

    def __init__(self, model: Any, compiler: str, cache_dtype: str | None = None) -> None:
        self.decoder = Decoder(model)
        self.cache_dtype = cache_dtype
        self.dense = Config(preset="dense", compiler=compiler)
        self._cache = cache_for(self.decoder, None, cache_dtype, exact=False)

    def prefill(self, prompts: Sequence[list[int]], room: int, kept: int = 0) -> None:
        """Feeds the prompts, which up to `room` tokens may follow. Their first `kept` are those of the last prompt."""
        kept = self._cache.rows[0].resumable(kept) if kept and self.decoder.spec.resumes else 0
        self._make_room([torch.tensor(each) for each in prompts], room, kept)
        self._logits: Any = Prefill(self.decoder, self._cache, Monitor()).feed(self._prompts)

    def fill_at_random(self, ids: Tensor, room: int) -> None:
        """Fills the cache as if by a prefill. All first tokens are equally likely."""
        self.prefill(ids[:, :1].tolist(), 1)
        self._make_room(list(ids), room, 0)
        for each in (*self._cache.pools, *self._cache.local):
            each.copy_(torch.randn_like(each, dtype=torch.bfloat16)) if each.itemsize == 1 else each.normal_()
        for number, row in enumerate(ids):
            self._cache.extend(number, row, densely=False)
        self._logits.zero_()

    def decode(self, config: Config, settings: Settings, hooks: Hooks) -> Generator[Column, None, None]:
        """The new tokens. With `output_logits` the loop is synchronous: a step runs once its column is asked for."""
        rules = Rules(self.decoder.inner, {}, self.ids, torch.ones_like(self.ids), settings)
        if settings.output_logits:
            rules.prepare_to_process()
        cache = self._cache
        request = Request(self.decoder, cache, config, settings, rules, Monitor())
        loop = Loop(request, self._prompts, self._logits.shape[1], hooks)
        local = [each.clone() for each in cache.local]  # windows and recurrent state, which steps overwrite
        try:
            yield from loop.columns(driver_for(loop), self.ids, self._logits)
        finally:
            for target, saved in zip(cache.local, local, strict=True):
                target.copy_(saved)
        weights = loop.engine.phases and loop.engine.phases.weights
        self.draft_bytes = weights.nbytes if weights else 0
        sketch_bytes = cache.sketch_bytes if sketched_stores(request) else 0
        state_bytes = sum(each.nbytes for each in loop.engine.layers.selecting)
        self.state_share = (state_bytes + sketch_bytes) / (cache.nbytes - cache.sketch_bytes)

    @contextmanager
    def steps(self, policy: Config | Callable[..., Tensor] | None) -> Iterator[TakeStep]:
        """Steps on given tokens: under a Config, or dense, with any function in place of the attention kernel."""
        fed = torch.zeros_like(self.ids[:, :1])

        def feed(tokens: Tensor) -> None:
            tokens.copy_(fed)

        def step(tokens: list[int]) -> Tensor:
            fed[:, 0] = torch.tensor(tokens)
            logits: Any = next(columns).logits
            return logits.to(self.decoder.embedding.dtype)

        config = policy if isinstance(policy, Config) else self.dense
        hooks = Hooks(before_step=feed, attend=None if isinstance(policy, Config) else policy)
        settings = Settings(max_new_tokens=self._room, output_logits=True)
        with closing(self.decode(config, settings, hooks)) as columns:
            next(columns)  # the prefill's
            yield step

    def least_bytes(self, share: float) -> float:
        """The bytes that a step must read: a token's weights, the windows, and that share of the other K and V."""
        total: float = self.decoder.weight_bytes
        for site in self.decoder.spec.sites:
            store = self.decoder.spec.stores[site.store]
            count = sum(min(len(row), store.window) if store.window else len(row) * share for row in self._prompts)
            is_fp8 = self.cache_dtype and not store.window
            total += count * store.position_bytes / (store.dtype.itemsize if is_fp8 else 1)
        return total

    def _make_room(self, ids: list[Tensor], room: int, kept: int) -> None:
        self._room = room
        self._prompts = [Prompt.of(each) for each in ids]
        self.ids = pad_sequence(ids, batch_first=True)
        self.decoder.rotary.longest = self.ids.shape[1]
        self._cache.arrange([(0, kept)] * len(ids), [self.ids.shape[1] + room] * len(ids))


def lone_state(config: Config, layers: int, query: Tensor, heads: int, length: int) -> Method:
    """A state for rows of up to `length` positions, with no model around it."""
    rows, query_heads, _, size = query.shape
    capacity = capacity_for(length)
    shape = Shape(
        layers=layers,
        slots=rows,
        heads=heads,
        group=query_heads // heads,
        head_size=size,
        value_size=size,
        capacity=capacity,
        scratch=rows * capacity,
        dtype=query.dtype,
        device=query.device,
    )
    counters = torch.zeros(len(Counts._fields), dtype=torch.int64, device=query.device)
    return state.new_state(config, shape, counters)
