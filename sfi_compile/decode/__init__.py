"""`sfi_compile.generate`: a decode loop of our own for transformers models."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from sfi_compile.backend import checked_config
from sfi_compile.checks import SFIWarning
from sfi_compile.config import Config
from sfi_compile.decode.cache import Cache
from sfi_compile.decode.loop import Hooks, Loop
from sfi_compile.decode.prefill import feed_prompts
from sfi_compile.decode.prompts import checked_ids, checked_mask
from sfi_compile.decode.sampling import NoChances
from sfi_compile.decode.settings import Settings, settings_for
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.generation import penalised_ids, unsupported_argument
from sfi_compile.models.one_liner import end_stream
from sfi_compile.models.refusals import refusals_for
from sfi_compile.runtime.garbage import collecting_after_compile
from sfi_compile.runtime.ops import made_current


@dataclass(frozen=True)
class Generation:
    """What `generate` returns with `return_dict_in_generate=True`."""

    sequences: Tensor
    logits: tuple[Tensor, ...] | None
    cache: Cache

    @property
    def past_key_values(self) -> Cache:
        return self.cache


@runtime_checkable
class SlowStepListener(Protocol):
    """A streamer that is told, before each token, what share of heads was slow in its step."""

    def note_slow_share(self, share: float) -> None: ...


def generate(
    model: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    max_new_tokens: int | None = None,
    options: Config | Mapping[str, Any] | None = None,
    *,
    exact: bool = False,
    streamer: Any = None,
    cache: Cache | None = None,
    **settings: Any,
) -> Any:
    """Generate with SFI, and return the ids as `model.generate` does. docs/reference.md lists the settings."""
    with ExitStack() as call:
        call.callback(end_stream, streamer)
        call.enter_context(refusals_for(exact))
        decoder = Decoder(model)
        config = checked_config(options=decoder.compiled_options if options is None else options)
        given_cache = settings.pop("past_key_values", None) if cache is None else cache
        if input_ids is None:
            raise _without_ids(settings, exact)
        ids = checked_ids(input_ids, decoder.vocabulary)
        chosen = settings_for(decoder, ids.shape[1], {"max_new_tokens": max_new_tokens, **settings}, exact)
        mask = checked_mask(ids, attention_mask, chosen)
        prompts = [row[flags] for row, flags in zip(ids, mask, strict=True)]
        chosen = chosen.within(decoder, max(map(len, prompts)))
        if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
            raise ValueError(f"streamer must have put and end methods, as transformers' streamers do: {streamer!r}.")
        cache = Cache(decoder, len(ids)) if given_cache is None else _own_cache(given_cache)

        # Tensors made in inference mode could not be updated by a later call outside it.
        with torch.inference_mode(False), torch.no_grad(), made_current(decoder.device), collecting_after_compile():
            with cache.in_use():
                _check_continues(cache, decoder, prompts)
                if streamer is not None:
                    streamer.put(ids)
                new_tokens, logits = _run(decoder, cache, penalised_ids(ids, mask), prompts, config, chosen, streamer)
            sequences = torch.cat([ids, new_tokens], 1).to(input_ids.device)
    return Generation(sequences, logits, cache) if chosen.return_dict_in_generate else sequences


def _without_ids(settings: Mapping[str, Any], exact: bool) -> ValueError:
    if settings.get("inputs_embeds") is not None:
        return unsupported_argument("inputs_embeds", exact)
    return ValueError("sfi_compile.generate needs input_ids.")


def _run(
    decoder: Decoder,
    cache: Cache,
    penalised: Tensor,
    prompts: list[Tensor],
    config: Config,
    settings: Settings,
    streamer: Any,
) -> tuple[Tensor, tuple[Tensor, ...] | None]:
    cache.make_room(prompts, settings.max_new_tokens, settings.exact)
    kept, room = [len(held) for held in cache.held], decoder.room_after(max(map(len, prompts)))
    first_logits = feed_prompts(decoder, cache, prompts)
    listens = isinstance(streamer, SlowStepListener)
    columns: list[Tensor] = []
    logits = []
    loop = Loop(decoder, cache, config, settings, first_logits.shape[1], Hooks(logs_slow_share=listens))
    try:
        with closing(loop.columns(penalised, first_logits)) as produced:
            for column in produced:
                if len(columns) == room:
                    problem = (
                        f"The sequence has passed the {decoder.position_limit} positions that the model is made for"
                    )
                    warnings.warn(f"{problem}, so what follows may be nonsense.", SFIWarning, stacklevel=3)
                columns.append(column.tokens)
                if column.logits is not None:
                    logits.append(column.logits)
                if listens:
                    streamer.note_slow_share(column.slow_share)
                if streamer is not None:
                    streamer.put(column.tokens)
    except NoChances:
        cache.keep(kept)  # the prompt's K and V may hold NaN
        raise
    new_tokens = torch.stack(columns, 1)
    # A row's last token is never fed back, so the cache does not hold it.
    fed = (new_tokens[:, :-1, None] == torch.tensor(settings.eos_token_ids)).any(2).cumsum(1) == 0
    for row, prompt in enumerate(prompts):
        cache.extend(row, torch.cat([prompt, new_tokens[row, :-1][fed[row]]]), densely=settings.exact)
    return new_tokens, tuple(logits) or None


def _own_cache(cache: Any) -> Cache:
    if not isinstance(cache, Cache):
        raise ValueError(
            f"cache must be one that sfi_compile.generate returned with return_dict_in_generate=True, "
            f"not a {type(cache).__name__}."
        )
    return cache


def _check_continues(cache: Cache, decoder: Decoder, prompts: list[Tensor]) -> None:
    cache.check_fits(decoder, len(prompts))
    if any(
        2 * shared < length - 1 for shared, length in zip(cache.shared_with(prompts), cache.prompt_lengths, strict=True)
    ):
        message = (
            "input_ids does not start as the cache's conversation does, so it replaces it. To continue, pass all of it."
        )
        warnings.warn(message, SFIWarning, stacklevel=3)
