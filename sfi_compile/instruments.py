"""All that `bench`, `evaluation` and `cli` use of the library, beside its public interface and `models`. Not public."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sfi_compile.config import MODEL_DTYPE, Config
from sfi_compile.decode.engine.drivers import driver_for
from sfi_compile.decode.engine.kinds import sketched_stores
from sfi_compile.decode.engine.loop import Hooks, Loop
from sfi_compile.decode.engine.transcript import Column
from sfi_compile.decode.kv_cache.cache import Cache
from sfi_compile.decode.kv_cache.writer import Writer
from sfi_compile.decode.monitor import Monitor
from sfi_compile.decode.prefill.coding import cache_dtype_for, coding_for
from sfi_compile.decode.prefill.feed import CHUNK, Prefill
from sfi_compile.decode.prefill.prefix_sharing import Sharing
from sfi_compile.decode.prompts import prompts_of
from sfi_compile.decode.request import Request
from sfi_compile.decode.settings import Settings
from sfi_compile.integrations.vllm import PRIVATE_ENVIRONMENT, choosing_flags, exact_flags, serve_command
from sfi_compile.integrations.vllm import check_version as check_vllm
from sfi_compile.kernels import kernels_for
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.step import Batch, Shape, capacity_for
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.sampled import empty_sketch
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.features.adapters import virtual_positions
from sfi_compile.models.hf_generate.rules import Rules
from sfi_compile.runtime import prefill, state
from sfi_compile.runtime.boundaries import is_boundary
from sfi_compile.runtime.counters import Counts
from sfi_compile.runtime.methods import Method
from sfi_compile.runtime.room import check_memory

__all__ = [
    "Hooks", "Settings", "empty_sketch", "Batch", "Attention", "KVView", "kernels_for", "check_memory", "is_boundary",
    "check_vllm", "choosing_flags", "exact_flags", "serve_command", "PRIVATE_ENVIRONMENT", "CHUNK",
]  # fmt: skip
# From a token for each row, to the next ones' logits [B, V]. None ends a row, whose logits are then meaningless.
TakeStep = Callable[[Sequence[int | None]], Tensor]


def generate_load(*arguments: Any) -> Any:
    from sfi_compile.integrations.vllm import private  # which needs vLLM

    return private.generate_load(*arguments)


def budget_of(config: Config, length: int = 0) -> int:
    """The most positions that a fast step reads, of a row of that length."""
    return state.fast_reads(config, length)


def most_read_whole(config: Config) -> int:
    """The longest context of which SFI leaves nothing out."""
    return state.budget_of(config).most_read_whole


def sampled_prefill(config: Config, model: Any, length: int) -> Config | None:
    """The options that bear on the prefill of a prompt of that length, or None if it is dense."""
    if prefill.why_dense(config, model.device, model.dtype) or length < prefill.LEAST_PROMPT:
        return None
    names = "sink", "prefill_limit", "dense_layers", "compiler"
    return Config(prefill="sampled", **{name: getattr(config, name) for name in names})


class OwnLoop:
    """The loop of `sfi_compile.generate`, on prompts that can be decoded from again and again."""

    logits: Tensor  # after the prompts
    state_share: float  # of the last run's state, scratch and sketches, over the cache's bytes
    draft_bytes: int  # of its drafts' weights
    around_attention: Any = None  # as in `Prefill`

    def __init__(self, model: Any, compiler: str, cache_dtype: str = MODEL_DTYPE, chunk: int | None = None) -> None:
        self.decoder = Decoder(model)
        self.dense = Config(preset="dense", compiler=compiler)
        self._chunk = chunk
        self.empty_cache(cache_dtype)

    @property
    def cache_dtype(self) -> str:
        return self._cache.dtype

    @property
    def stored_share(self) -> float:
        """The bytes that a position takes in the layers with no window, over those in the model's dtype."""
        pooled = sum(each.shape[1] * each.shape[3] * each.itemsize for each in self._cache.pools)
        plain = sum(each.position_bytes for each in self._cache.stores if not each.window)
        return pooled / plain if plain else 1

    def cache_dtype_for(self, config: Config, named: str | None) -> str:
        """The dtype that `generate` would give a new cache. One that is `named` holds for all that can read it."""
        return cache_dtype_for(self.decoder, config, None if config.why_no_codes else named)

    def empty_cache(self, cache_dtype: str) -> None:
        self._cache = Cache(self.decoder, coding_for(self.decoder, cache_dtype))

    @property
    def kv_bytes(self) -> int:
        return self._cache.nbytes - self._cache.sketch_bytes

    def prefill(self, prompts: Sequence[list[int]], room: int, config: Config | None = None) -> None:
        """Feeds each prompt whole, by default densely, into a row that shares nothing. `room` tokens may follow."""
        self._make_room([torch.tensor(each) for each in prompts], room)
        self.logits = cast(Tensor, self._prefill(config).feed(self._prompts))

    def resume(self, prompts: Sequence[list[int]], room: int, config: Config | None = None) -> None:
        """Feeds them as `generate` does, which reuses what the cache holds and shares what they have in common."""
        self._take([torch.tensor(each) for each in prompts], room)
        feeder = self._prefill(config)
        sharing = Sharing(self.decoder, self._cache, feeder, exact=False, is_kept=self.decoder.spec.resumes)
        needs = [len(each) + room for each in self._prompts]
        self.logits = cast(Tensor, sharing.feed(self._prompts, sharing.matches(self._prompts, True), needs, True))

    def fill_at_random(self, ids: Tensor, room: int) -> None:
        """Fills the cache as if by a prefill. All first tokens are equally likely."""
        self.prefill(ids[:, :1].tolist(), 1)
        self._make_room(list(ids), room)
        for each in (*self._cache.pools, *self._cache.local):
            each.normal_() if each.is_floating_point() else each.zero_()
        writer = Writer(self._cache, slice(0, len(ids)), 0, torch.ones_like(ids, dtype=torch.bool))
        for store in self._cache.coded_stores:
            pair = writer.views[store].keys, writer.views[store].values
            writer.write(
                store, *(each.new_empty(*each.shape[:2], ids.shape[1], each.shape[3]).normal_() for each in pair)
            )
        for number, row in enumerate(ids):
            self._cache.extend(number, row, densely=False)
        self.logits.zero_()

    def decode(self, config: Config, settings: Settings, hooks: Hooks) -> Generator[Column, None, None]:
        """The new tokens. With `output_logits` the loop is synchronous: a step runs once its column is asked for."""
        rules = Rules(self.decoder.inner, {}, self.ids, torch.ones_like(self.ids), settings)
        if settings.output_logits:
            rules.prepare_to_process()
        cache = self._cache
        request = Request(self.decoder, cache, config, settings, rules, Monitor())
        self._loop = loop = Loop(request, self._prompts, self.logits.shape[1], hooks)
        local = [each.clone() for each in cache.local]  # windows and recurrent state, which steps overwrite
        try:
            yield from loop.columns(driver_for(loop), self.ids, self.logits)
        finally:
            del self._loop
            for target, saved in zip(cache.local, local, strict=True):
                target.copy_(saved)
        weights = loop.engine.phases and loop.engine.phases.weights
        self.draft_bytes = weights.nbytes if weights else 0
        sketch_bytes = cache.sketch_bytes if sketched_stores(request) else 0
        state_bytes = sum(each.nbytes for each in loop.engine.layers.selecting)
        self.state_share = (state_bytes + sketch_bytes) / self.kv_bytes

    @contextmanager
    def steps(self, policy: Config | Callable[..., Tensor] | None) -> Iterator[TakeStep]:
        """Steps on given tokens: under a Config, or dense, with any function in place of the attention kernel."""
        fed = torch.zeros_like(self.ids[:, :1])

        def feed(tokens: Tensor) -> None:
            tokens.copy_(fed)

        def step(tokens: Sequence[int | None]) -> Tensor:
            self._loop.end(row for row, token in enumerate(tokens) if token is None)
            fed[:, 0] = torch.tensor([token or 0 for token in tokens])
            logits: Any = next(columns).logits
            return logits.to(self.decoder.embedding.dtype)

        config = policy if isinstance(policy, Config) else self.dense
        hooks = Hooks(before_step=feed, attend=None if isinstance(policy, Config) else policy, shares_prefixes=False)
        settings = Settings(max_new_tokens=self._room, output_logits=True)
        with closing(self.decode(config, settings, hooks)) as columns:
            next(columns)  # the prefill's
            yield step

    def least_bytes(self, share: float) -> float:
        """The bytes that a step must read: a token's weights, the windows, and that share of the other K and V."""
        total, share = float(self.decoder.weight_bytes), share * self.stored_share
        for site in self.decoder.spec.sites:
            store = self.decoder.spec.stores[site.store]
            count = sum(min(len(row), store.window) if store.window else len(row) * share for row in self._prompts)
            total += count * store.position_bytes
        return total

    def row_bytes(self, length: int, shared: int) -> int:
        stores = self.decoder.spec.stores
        return sum(
            each.position_bytes * (min(length, each.window) if each.window else length - shared) for each in stores
        )

    def _prefill(self, config: Config | None) -> Prefill:
        feeder = Prefill(self.decoder, self._cache, Monitor(), self._chunk, config or self.dense)
        feeder.around_attention = self.around_attention
        return feeder

    def _take(self, ids: list[Tensor], room: int) -> None:
        self._room = room
        self.ids = pad_sequence(ids, batch_first=True)
        mask = torch.arange(self.ids.shape[1]) < torch.tensor([*map(len, ids)])[:, None]
        self._prompts = prompts_of(self.decoder, self.ids, None, mask, virtual_positions(self.decoder))
        # Nothing is fed again here, so LongRoPE starts with the frequencies that it would turn to.
        rotary, longest = self.decoder.rotary, max(map(len, self._prompts))
        turn = rotary.tokens_before_turn(longest) or room
        rotary.longest = longest + turn * (turn < room)

    def _make_room(self, ids: list[Tensor], room: int) -> None:
        self._take(ids, room)
        self._cache.arrange([(0, 0)] * len(ids), [max(map(len, self._prompts)) + room] * len(ids))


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
