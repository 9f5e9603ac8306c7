"""How to generate: the call's keywords, then its generation config, then the model's, as in transformers."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from sfi_compile.checks import check_choice, checked_integer, checked_number
from sfi_compile.config import CACHE_DTYPES
from sfi_compile.decode.monitor import Monitor
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.refusals import Unsupported

_log = logging.getLogger(__name__)
_DEFAULT_NEW_TOKENS = 512
_DEFAULT_TOP_K = 50  # transformers'
_SEED_STRIDE = 0x9E3779B97F4A7C15  # between rows, so that near seeds share none


@dataclass(frozen=True, kw_only=True)
class Settings:
    max_new_tokens: int
    row_limits: tuple[int, ...] = ()  # where rows have their own
    made: int = 0  # new tokens that earlier legs of the call have given
    limit_is_default: bool = False  # no keyword chose it
    limit_is_ours: bool = False  # nor did a config
    min_new_tokens: int = 0
    eos_token_ids: tuple[int, ...] = ()
    pad_token_id: int | None = None
    repetition_penalty: float = 1.0
    do_sample: bool = False
    temperature: float | tuple[float, ...] = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | tuple[int, ...] | None = None
    copies: int = 1  # sequences for each prompt
    prefill_chunk_size: int | None = None
    return_dict_in_generate: bool = False
    output_logits: bool = False
    output_scores: bool = False
    output_logprobs: bool = False
    exact: bool = False
    drafts: bool = False
    draft_weights: str | None = None
    cache_dtype: str | None = None

    @property
    def speculates(self) -> bool:
        return self.exact or self.drafts

    def limits(self, rows: int) -> list[int]:
        return list(self.row_limits) or [self.max_new_tokens] * rows

    def seeds(self, rows: int) -> list[int]:
        if isinstance(self.seed, tuple):
            return list(self.seed)
        # Drawn from torch's own generator, so that torch.manual_seed works too.
        first = int(torch.randint(2**62, (), device="cpu")) if self.seed is None else self.seed
        return [first + row * _SEED_STRIDE for row in range(rows)]

    def within(self, decoder: Decoder, prompt_length: int) -> "Settings":
        """The settings, checked against the model's positions. A limit that the user did not choose gives way."""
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
        if prompt_length + settings.max_new_tokens - 1 > (window := decoder.spec.unkept_window):
            raise Unsupported(f"the sequence would outgrow both its positions and its attention window of {window}")
        return settings


def monitor_for(values: Mapping[str, Any]) -> Monitor:
    cancel, max_time = values.get("cancel"), values.get("max_time")
    if cancel is not None and not callable(getattr(cancel, "is_set", None)):
        raise ValueError(f"cancel must be a threading.Event, not {cancel!r}.")
    progress = values.get("progress") is None or _flag("progress", values["progress"])
    return Monitor(cancel, None if max_time is None else checked_number("max_time", max_time, 0), progress)


def settings_for(values: Mapping[str, Any], keywords: Mapping[str, Any], shape: torch.Size, exact: bool) -> Settings:
    """The checked settings. `values` are the `keywords` over the configs, and `shape` is the prompt's."""
    prompts, prompt_width = shape

    def get(name: str, default: Any) -> Any:
        return default if values.get(name) is None else values[name]

    def length(name: str, total_name: str) -> int | None:
        if values.get(name) is not None:
            if keywords.get(total_name) is not None:
                _log.warning("%s is ignored, since %s is set to %s.", total_name, name, values[name])
            return _count(name, max(row_limits) if row_limits and name == "max_new_tokens" else values[name])
        total = values.get(total_name)
        return None if total is None else _count(total_name, total) - prompt_width

    def by_row(name: str, check: Callable[[str, Any], Any], default: Any = None) -> Any:
        """One value, or a tuple with one for each sequence."""
        value = value.tolist() if hasattr(value := get(name, default), "tolist") else value
        if not isinstance(value, list | tuple):
            return None if value is None else check(name, value)
        if len(value) != prompts * copies:
            raise ValueError(f"{name} has {len(value)} values, but there are {prompts * copies} sequences.")
        return tuple(check(name, each) for each in value)

    do_sample = _flag("do_sample", get("do_sample", False))
    copies = checked_integer("num_return_sequences", get("num_return_sequences", 1), 1)
    if copies > 1 and not do_sample:
        raise ValueError("num_return_sequences above 1 needs do_sample=True, or all would be the same.")
    row_limits = limits if isinstance(limits := by_row("max_new_tokens", _count), tuple) else ()
    most, chunk = length("max_new_tokens", "max_length"), values.get("prefill_chunk_size")
    if most is not None and most < 1 and limits is None:
        raise ValueError(
            f"max_length is {values['max_length']}, but the prompt has {prompt_width} tokens. Set max_new_tokens."
        )
    eos_ids = _token_ids("eos_token_id", get("eos_token_id", []))
    pad_ids = _token_ids("pad_token_id", get("pad_token_id", []), least=-(2**31))
    return_dict = _flag("return_dict_in_generate", get("return_dict_in_generate", False))
    limit_name = "max_length" if values.get("max_new_tokens") is None else "max_new_tokens"
    settings = Settings(
        max_new_tokens=_DEFAULT_NEW_TOKENS if most is None else most,
        row_limits=row_limits,
        copies=copies,
        prefill_chunk_size=None if chunk is None else checked_integer("prefill_chunk_size", chunk, 1),
        limit_is_default=keywords.get(limit_name) is None,
        limit_is_ours=most is None,
        min_new_tokens=length("min_new_tokens", "min_length") or 0,
        eos_token_ids=eos_ids,
        pad_token_id=next(iter(pad_ids + eos_ids), None),
        repetition_penalty=_positive("repetition_penalty", get("repetition_penalty", 1)),
        return_dict_in_generate=return_dict,
        output_logits=_flag("output_logits", get("output_logits", False)) and return_dict,
        output_scores=_flag("output_scores", get("output_scores", False)) and return_dict,
        output_logprobs=_flag("output_logprobs", get("output_logprobs", False)) and return_dict,
        exact=_flag("exact", exact),
        drafts=_flag("drafts", get("drafts", False)),
        draft_weights=_choice("draft_weights", values.get("draft_weights"), "int8"),
        cache_dtype=_choice("cache_dtype", values.get("cache_dtype"), *CACHE_DTYPES),
    )
    if settings.draft_weights and not exact:
        raise ValueError("draft_weights needs exact=True. Otherwise, quantise the model itself with torchao.")
    if not do_sample:
        return settings
    return replace(
        settings,
        do_sample=True,
        temperature=by_row("temperature", lambda name, value: _positive(f"With do_sample=True, {name}", value), 1),
        top_k=checked_integer("top_k", values.get("top_k", _DEFAULT_TOP_K) or 0, 0),
        top_p=checked_number("top_p", get("top_p", 1), 0, 1),
        min_p=checked_number("min_p", get("min_p", 0), 0, 1),
        seed=by_row("seed", _count),
    )


def _token_ids(name: str, value: Any, least: int = 0) -> tuple[int, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(checked_integer(name, each, least) for each in (value if isinstance(value, list | tuple) else [value]))


def _count(name: str, value: Any) -> int:
    return checked_integer(name, value, 0)


def _positive(name: str, value: Any) -> float:
    if (number := checked_number(name, value, 0)) == 0:
        raise ValueError(f"{name} must be above 0.")
    return number


def _choice(name: str, value: Any, *choices: str) -> str | None:
    if value is not None:
        check_choice(name, value, choices)
    return value


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return value
