"""Generation in each of the loops that the sweep compares. All sample a token, and most are then fed the text's."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from sfi_compile import Config
from sfi_compile.bench.dense import sdpa_over
from sfi_compile.bench.pacing import Pacer, Timing
from sfi_compile.bench.workload import Workload
from sfi_compile.instruments import Hooks, OwnLoop, Settings, forced_flags

SAMPLING: dict[str, Any] = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}  # Qwen3's own


def sampling(new_tokens: int) -> Settings:
    return Settings(max_new_tokens=new_tokens, **SAMPLING)


def time_own_loop(loop: OwnLoop, text: Tensor, config: Config, pacer: Pacer, sdpa: bool = False) -> Timing:
    """`text` [B, T] follows the loop's prompts."""

    def pace(tokens: Tensor, forced: list[Tensor]) -> None:
        pacer.before_step(forced)
        tokens.copy_(text[:, pacer.step, None])

    hooks = Hooks(before_step=pace, attend=sdpa_over(loop.ids.shape[1]) if sdpa else None)
    list(loop.decode(config, replace(sampling(pacer.calls + 1), seed=0), hooks))
    return pacer.timing


def time_static_generate(workload: Workload, context: int, pacer: Pacer) -> Timing:
    """transformers compiles the model itself on a GPU, with Inductor and CUDA graphs."""
    workload.cache.rewind(context - 1)
    return _time_generate(workload, context, workload.cache.keywords, pacer)


def time_one_liner(workload: Workload, context: int, pacer: Pacer, config: Config) -> Timing:
    """It is fed its own tokens, since with a logits processor the loop would wait for each."""
    model = torch.compile(workload.model, backend="sfi", options=vars(replace(config, **workload.trigger_option)))

    def pace(ids: Tensor) -> None:
        if ids.dim() == 1 and pacer.step < pacer.calls - 1:  # not the prompt, or the last, which no step follows
            pacer.before_step(forced_flags(workload.cache) if pacer.step == 0 else ())

    workload.cache.rewind(context - 1)
    streamer = SimpleNamespace(put=pace, end=lambda: None)
    _generate(model, workload.tokens[:, :context], pacer.calls + 1, streamer=streamer, **workload.cache.keywords)
    return pacer.timing


def time_plain_generate(workload: Workload, contexts: list[int], steps: int) -> list[Timing]:
    """Uses the workload's cache up."""
    cache, timings = workload.cache.as_dynamic(), []
    for context in sorted(contexts, reverse=True):
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys[:, :, : context - 1], layer.values[:, :, : context - 1]
        keywords = dict.fromkeys(workload.cache.keywords, cache)
        timings.append(_time_generate(workload, context, keywords, Pacer(steps, workload.device)))
    return timings


def _time_generate(workload: Workload, context: int, keywords: dict[str, Any], pacer: Pacer) -> Timing:
    def pace(ids: Tensor, scores: Tensor) -> Tensor:
        pacer.before_step(forced_flags(workload.cache) if pacer.step == 0 else ())
        return scores.scatter_(1, workload.tokens[:, context + pacer.step, None], 1e4)

    _generate(workload.model, workload.tokens[:, :context], pacer.calls, logits_processor=[pace], **keywords)
    return pacer.timing


def _generate(model: Any, prompt: Tensor, new_tokens: int, **keywords: Any) -> None:
    ends = {"eos_token_id": model.get_input_embeddings().num_embeddings, "pad_token_id": 0}
    mask = torch.ones_like(prompt)
    model.generate(prompt, attention_mask=mask, max_new_tokens=new_tokens, **ends, **SAMPLING, **keywords)
