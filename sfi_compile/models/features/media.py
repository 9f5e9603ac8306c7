"""Images, video and audio in the prompt. Only the model knows their layout, so it feeds such a prompt itself."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sfi_compile.models.decoder import Decoder

# A forward's arguments that are not its modalities' inputs.
_OTHER_ARGUMENTS = re.compile(
    r"labels|position_ids|use_cache|logits_to_keep|return_dict|kwargs|output_.*|cache.*|past_.*"
)
_PLACEHOLDER = re.compile(r"(image|video|audio)_token_(id|index)")


def media_among(keywords: dict[str, Any], decoder: Decoder) -> dict[str, Any]:
    """Takes the media out of `keywords`. A processor gives token types for plain text too, which then say nothing."""
    if not placeholders_of(decoder):
        return {}
    names = [name for name in keywords if name in decoder.arguments and not _OTHER_ARGUMENTS.fullmatch(name)]
    media = {name: value for name in names if (value := keywords.pop(name)) is not None}
    return {} if all(name.endswith("token_type_ids") for name in media) else media


def placeholders_of(decoder: Decoder) -> list[int]:
    """The ids of the tokens that media take the place of."""
    config = decoder.model.config
    names = [name for name in (*vars(config), *config.attribute_map) if _PLACEHOLDER.fullmatch(name)]
    return [value for name in names if isinstance(value := getattr(config, name, None), int)]


def has_placeholders(decoder: Decoder, ids: Tensor) -> bool:
    return bool(torch.isin(ids, ids.new_tensor(placeholders_of(decoder))).any())


def feed_with_media(
    decoder: Decoder,
    ids: Tensor,
    mask: Tensor,
    media: Mapping[str, Any],
    store: Callable[[int, Tensor, Tensor], None],
    cache_layers: list[Any],
) -> tuple[Tensor, Tensor]:
    """Feeds them as transformers' prefill does. Returns the logits after the rows, and their next positions."""
    from sfi_compile.models.probe.feed import Recording

    model, cache = decoder.runner, Recording(decoder.spec, store, cache_layers, ids.shape[1])
    keywords = {name: each.to(ids.device) if isinstance(each, Tensor) else each for name, each in media.items()}
    keywords |= {"attention_mask": mask.long(), decoder.cache_argument: cache, "use_cache": True}
    keywords["position_ids"] = positions = model._prepare_position_ids_for_generation(ids, dict(keywords))
    if "logits_to_keep" in decoder.arguments:
        keywords["logits_to_keep"] = 1
    inputs = model.prepare_inputs_for_generation(ids, is_first_iteration=True, **keywords)
    # Where positions have an axis for time, height and width, text counts on along all.
    lasts = positions.reshape(-1, *positions.shape[-2:])[-3:, :, -1]
    if (lasts != lasts[0]).any():
        raise ValueError("The prompt must end in text, not in an image or the like.")
    following = lasts[0].expand(len(ids)) + 1
    return model(**inputs, return_dict=True).logits[:, -1], following.to("cpu", torch.int64)
