"""`sfi_compile.generate`: a decode loop of our own for transformers models."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from sfi_compile.backend import checked_config
from sfi_compile.config import Config, check_dense_layers
from sfi_compile.decode.call import Call
from sfi_compile.decode.kv_cache.cache import Cache
from sfi_compile.decode.prefill.coding import cache_for
from sfi_compile.decode.prompts import check_embeddings, checked_ids, checked_mask, prompts_of
from sfi_compile.decode.request import Request
from sfi_compile.decode.settings import monitor_for, settings_for
from sfi_compile.decode.speculative.drafter import check_drafts
from sfi_compile.garbage import collecting_after_compile
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.features.adapters import virtual_positions
from sfi_compile.models.features.media import media_among, placeholders_of
from sfi_compile.models.hf_generate.custom_generate import users_call
from sfi_compile.models.hf_generate.generation import merged_settings
from sfi_compile.models.hf_generate.offered_signature import offered_to_transformers
from sfi_compile.models.hf_generate.rules import Rules
from sfi_compile.models.hf_generate.streams import end_stream
from sfi_compile.models.refusals import refusals_for
from sfi_compile.runtime.ops import made_current


@offered_to_transformers
def generate(
    model: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    max_new_tokens: int | list[int] | None = None,
    options: Config | Mapping[str, Any] | None = None,
    *,
    exact: bool = False,
    streamer: Any = None,
    cache: Cache | None = None,
    **settings: Any,
) -> Any:
    """Generate with SFI, and return the ids as `model.generate` does. docs/reference.md lists the settings."""
    if (as_made := users_call(settings.get("generation_config"))) is not None:
        return generate(as_made[0], **as_made[1])
    with ExitStack() as stack:
        stack.callback(end_stream, streamer)
        stack.enter_context(refusals_for(exact))
        # Tensors made in inference mode could not be updated by a later call outside it.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        decoder = Decoder(model)
        config = checked_config(options=decoder.compiled_options if options is None else options)
        check_dense_layers(config, max(site.number for site in decoder.spec.sites))
        if (inputs := settings.pop("inputs", None)) is not None:
            if input_ids is not None:
                raise ValueError("inputs is another name for input_ids. Pass only one of them.")
            input_ids = inputs
        given_cache = settings.pop("past_key_values", None) if cache is None else cache
        embeddings, media = settings.pop("inputs_embeds", None), media_among(settings, decoder)
        ids, shape = _checked_prompt(decoder, input_ids, embeddings, bool(media), given_cache is not None)
        keywords = {"max_new_tokens": max_new_tokens, **settings}
        values = merged_settings(decoder.model.generation_config, keywords, exact)
        monitor = monitor_for(values)
        chosen = settings_for(values, keywords, shape, exact)
        mask = checked_mask(ids, shape, attention_mask, chosen)
        if (media or decoder.spec.needs_length) and not mask[:, -1].all():
            raise ValueError("With this model and these inputs, no row may end in padding. Pad on the left.")
        prompts = prompts_of(decoder, ids, embeddings, mask, virtual_positions(decoder))
        places = (each.columns if decoder.spec.needs_length else each.positions for each in prompts)
        chosen = chosen.within(decoder, max(int(each[-1]) + 1 for each in places))
        if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
            raise ValueError(f"streamer must have put and end methods, as transformers' streamers do: {streamer!r}.")
        check_drafts(decoder, config, chosen, len(prompts) * chosen.copies)
        cache = cache_for(decoder, given_cache, config, chosen)
        cache.check_fits(decoder)
        cache.check_room(len(prompts) * chosen.copies, max(map(len, prompts)) + chosen.max_new_tokens)
        all_ids, all_mask = (each.repeat_interleave(chosen.copies, 0) for each in (ids, mask))
        rules = Rules(decoder.inner, values, all_ids, all_mask, chosen)
        is_kept = given_cache is not None or chosen.return_dict_in_generate
        call = Call(Request(decoder, cache, config, chosen, rules, monitor), streamer, is_kept)
        with made_current(decoder.device), collecting_after_compile():
            cache.use(lambda: call.run(prompts, ids, mask, media))
        device = (embeddings if input_ids is None else input_ids).device
        sequences = torch.cat([all_ids, *(column.tokens[:, None] for column in call.columns)], 1).to(device)
    if not chosen.return_dict_in_generate:
        return sequences
    from sfi_compile.models.hf_generate.output import CACHE_KEY, Generation

    logits = tuple(column.logits for column in call.columns if column.logits is not None)
    outputs: dict[str, Any] = {
        "sequences": sequences,
        "scores": rules.scores,
        "logits": logits if chosen.output_logits else None,
        CACHE_KEY: cache,
    }
    if chosen.output_logprobs:
        by_column = torch.tensor([column.logprobs for column in call.columns], dtype=torch.float32, device=device)
        outputs["logprobs"] = by_column.view(len(call.columns), len(sequences)).T.contiguous()
    return Generation(**outputs, reused_tokens=tuple(call.reused), cancelled=monitor.has_cut_short)


def _checked_prompt(
    decoder: Decoder, input_ids: Any, embeddings: Any, has_media: bool, has_cache: bool
) -> tuple[Tensor, torch.Size]:
    """The ids that the result starts with, and the prompt's rows and width."""
    if input_ids is None and embeddings is None:
        raise ValueError("sfi_compile.generate needs input_ids or inputs_embeds.")
    if has_media and (embeddings is not None or decoder.adds_positions):
        raise ValueError("Images and the like need input_ids, and no inputs_embeds or prompt tuning.")
    placeholders = placeholders_of(decoder) if has_media or has_cache else []
    ids = None if input_ids is None else checked_ids(input_ids, decoder.vocabulary, placeholders)
    if embeddings is not None:
        check_embeddings(embeddings, decoder, ids)
    if ids is None:
        return torch.zeros(len(embeddings), 0, dtype=torch.int64, device="cpu"), embeddings.shape[:2]
    return ids, ids.shape
