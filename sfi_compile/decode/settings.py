"""How to generate: the call's keywords, then its generation config, then the model's, as in transformers."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sfi_compile.checks import checked_integer, checked_number
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.generation import merged_settings

_log = logging.getLogger(__name__)
_DEFAULT_NEW_TOKENS = 512
_DEFAULT_TOP_K = 50  # transformers'


@dataclass(frozen=True, kw_only=True)
class Settings:
    max_new_tokens: int
    limit_is_default: bool = False  # no keyword chose it
    limit_is_ours: bool = False  # nor did a config
    min_new_tokens: int = 0
    eos_token_ids: tuple[int, ...] = ()
    pad_token_id: int | None = None
    repetition_penalty: float = 1.0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    return_dict_in_generate: bool = False
    output_logits: bool = False
    exact: bool = False
    windows: Mapping[int, int] = field(default_factory=dict)  # by layer, those that the sequence may outgrow

    def within(self, decoder: Decoder, prompt_length: int) -> "Settings":
        """Checked against the model's positions. A limit that the user did not choose gives way to them."""
        room = decoder.room_after(prompt_length)
        settings = self
        gives_way = self.limit_is_ours or not decoder.can_pass_last_position
        if room and self.max_new_tokens > room and gives_way:
            if not self.limit_is_default:
                raise ValueError(
                    f"After {prompt_length} tokens the model's positions leave room for {room} new ones, "
                    f"not {self.max_new_tokens}."
                )
            settings = replace(self, max_new_tokens=room)
        return replace(
            settings, windows=decoder.windows(prompt_length, prompt_length + settings.max_new_tokens, self.exact)
        )


def settings_for(decoder: Decoder, prompt_width: int, keywords: dict[str, Any], exact: bool) -> Settings:
    values = merged_settings(decoder.model.generation_config, keywords, exact)

    def get(name: str, default: Any) -> Any:
        return default if values.get(name) is None else values[name]

    def length(name: str, total_name: str) -> int | None:
        if values.get(name) is not None:
            if keywords.get(total_name) is not None:
                _log.warning("%s is ignored, since %s is set to %s.", total_name, name, values[name])
            return checked_integer(name, values[name], int(name == "max_new_tokens"))
        total = values.get(total_name)
        return None if total is None else checked_integer(total_name, total, 0) - prompt_width

    most = length("max_new_tokens", "max_length")
    if most is not None and most < 1:
        raise ValueError(
            f"max_length is {values['max_length']}, but the prompt has {prompt_width} tokens. Set max_new_tokens."
        )
    eos_ids = _token_ids("eos_token_id", get("eos_token_id", []))
    pad_ids = _token_ids("pad_token_id", get("pad_token_id", []), least=-(2**31))
    return_dict = _flag("return_dict_in_generate", get("return_dict_in_generate", False))
    settings = Settings(
        max_new_tokens=most or _DEFAULT_NEW_TOKENS,
        limit_is_default=keywords.get("max_length" if values.get("max_new_tokens") is None else "max_new_tokens")
        is None,
        limit_is_ours=most is None,
        min_new_tokens=length("min_new_tokens", "min_length") or 0,
        eos_token_ids=eos_ids,
        pad_token_id=next(iter(pad_ids + eos_ids), None),
        repetition_penalty=_positive("repetition_penalty", get("repetition_penalty", 1)),
        return_dict_in_generate=return_dict,
        output_logits=_flag("output_logits", get("output_logits", False)) and return_dict,
        exact=_flag("exact", exact),
    )
    if not _flag("do_sample", get("do_sample", False)):
        return settings
    return replace(
        settings,
        do_sample=True,
        temperature=_positive("With do_sample=True, temperature", get("temperature", 1)),
        top_k=checked_integer("top_k", values.get("top_k", _DEFAULT_TOP_K) or 0, 0),
        top_p=checked_number("top_p", get("top_p", 1), 0, 1),
        min_p=checked_number("min_p", get("min_p", 0), 0, 1),
        seed=None if values.get("seed") is None else checked_integer("seed", values["seed"], 0) % 2**64,
    )


def _token_ids(name: str, value: Any, least: int = 0) -> tuple[int, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(checked_integer(name, each, least) for each in (value if isinstance(value, list | tuple) else [value]))


def _positive(name: str, value: Any) -> float:
    if (number := checked_number(name, value, 0)) == 0:
        raise ValueError(f"{name} must be above 0.")
    return number


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return value
