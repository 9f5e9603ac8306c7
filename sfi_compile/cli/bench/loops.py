"""Generation in each of the loops that the sweep compares. All sample a token, and then are fed the text's."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sfi_compile.cli.bench.dense import switch_to_sdpa
from sfi_compile.cli.bench.pacing import Pacer, Timing
from sfi_compile.cli.bench.workload import Workload
from sfi_compile.config import Config
from sfi_compile.decode.cache import Cache
from sfi_compile.decode.loop import Loop
from sfi_compile.decode.models import Decoder
from sfi_compile.decode.settings import Settings
from sfi_compile.runtime import store

SAMPLING: dict[str, Any] = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}  # Qwen3's own


class _PacedLoop(Loop):
    pacer: Pacer
    text: Tensor

    def advance(self) -> None:
        self.pacer.before_step(lambda: self.forward.states)
        self.tokens.copy_(self.text[:, self.pacer.step, None])
        super().advance()


def time_own_loop(
    decoder: Decoder, cache: Cache, tokens: Tensor, context: int, config: Config, pacer: Pacer, sdpa: bool = False
) -> Timing:
    """`cache` holds at least the first `context` of `tokens`."""
    ids = tokens[:, :context].cpu()
    cache.held = list(ids)
    # An end that never comes, so that its bookkeeping is timed too.
    settings = Settings(max_new_tokens=pacer.calls + 1, eos_token_ids=(decoder.vocabulary,), seed=0, **SAMPLING)
    first_logits = decoder.embedding.new_zeros(len(ids), decoder.vocabulary)
    loop = _PacedLoop(decoder, cache, config, settings, ids, first_logits)
    loop.pacer, loop.text = pacer, tokens[:, context:]
    with loop:
        if sdpa:
            loop.forward(loop.tokens, loop.lengths, loop.running)
            switch_to_sdpa(loop.forward.states, context)
        for _ in loop.steps():
            pass
    return pacer.timing


def own_cache(decoder: Decoder, workload: Workload) -> Cache:
    """The workload's memory, through tensors of its own: the loop marks them for Dynamo."""
    cache = Cache(decoder, workload.batch)
    cache.keys = [layer.keys.detach() for layer in workload.cache.layers]
    cache.values = [layer.values.detach() for layer in workload.cache.layers]
    return cache


def time_static_generate(workload: Workload, context: int, pacer: Pacer, config: Config | None = None) -> Timing:
    """transformers compiles the model itself on a GPU, with Inductor and CUDA graphs. With `config`, SFI does."""
    model = workload.model
    if config is not None:
        model = torch.compile(model, backend="sfi", options=vars(replace(config, **workload.trigger_option)))
    workload.cache.rewind(context - 1)
    deepest_keys = workload.cache.layers[-1].keys
    return _time_generate(model, workload.tokens, context, workload.cache.keywords, pacer, deepest_keys)


def time_plain_generate(workload: Workload, contexts: list[int], steps: int) -> list[Timing]:
    """Uses the workload's cache up: a dynamic cache copies itself, and there may be no room for both."""
    from transformers import DynamicCache

    cache = DynamicCache(config=workload.model.config)
    for index, static in enumerate(workload.cache.layers):
        cache.update(static.keys[:, :, :1], static.values[:, :, :1], index)
        cache.layers[index].keys, cache.layers[index].values = static.keys, static.values
        static.keys = static.values = None
    timings = []
    for context in sorted(contexts, reverse=True):
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys[:, :, : context - 1], layer.values[:, :, : context - 1]
        keywords = dict.fromkeys(workload.cache.keywords, cache)
        timings.append(
            _time_generate(workload.model, workload.tokens, context, keywords, Pacer(steps, workload.device))
        )
    return timings


def _time_generate(
    model: Any, tokens: Tensor, context: int, keywords: dict[str, Any], pacer: Pacer, keys: Tensor | None = None
) -> Timing:
    def pace(ids: Tensor, scores: Tensor) -> Tensor:
        pacer.before_step(lambda: [] if keys is None else store.states_of(keys))
        return scores.scatter_(1, tokens[:, context + pacer.step, None], 1e4)

    prompt = tokens[:, :context]
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=pacer.calls,
        eos_token_id=model.get_input_embeddings().num_embeddings,
        pad_token_id=0,
        logits_processor=[pace],
        **SAMPLING,
        **keywords,
    )
    return pacer.timing
