"""The backend's options."""

import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from sfi_compile.checks import check_choice, checked_integer, checked_number
from sfi_compile.selectors import NAMED_SELECTORS, LookaheadSelector, PaperSelector, Selector

_PRESETS: dict[str, dict[str, Any]] = {
    "default": {"trigger": "sentence_start", "guard": "drift", "selector": "lookahead", "layout": "indexed"},
    "paper": {"trigger": "boundary", "guard": None, "selector": "paper", "layout": "packed"},
}
_CHOICES = {
    "trigger": ("sentence_start", "boundary", "interval"),
    "layout": ("indexed", "packed"),
    "compiler": ("auto", "inductor", "eager"),
}
_LEAST = {"sink": 0, "recent": 1, "selected": 0, "max_interval": 1, "min_interval": 1}
_FROM_PRESET: Any = object()
GENERATION_SETTINGS = (
    *("max_new_tokens", "max_length", "min_new_tokens", "min_length", "eos_token_id", "pad_token_id", "bos_token_id"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed"),
    *("return_dict_in_generate", "output_logits", "generation_config"),
)


@dataclass(frozen=True, kw_only=True)
class Config:
    """The `options` of `torch.compile(model, backend="sfi", options=...)`. docs/reference.md explains each."""

    preset: str = "default"
    sink: int = 4
    recent: int = 256
    selected: int = 2048
    max_interval: int = _FROM_PRESET
    min_interval: int = 4
    trigger: str = _FROM_PRESET
    guard: str | float | None = _FROM_PRESET
    drift_limit: float = 0.15
    selector: str | Selector = _FROM_PRESET
    tokenizer: Any = None
    boundary_ids: Collection[int] | None = None
    layout: str = _FROM_PRESET
    dense_layers: Collection[int] = ()
    compiler: str = "auto"
    strict: bool = False

    def __new__(cls, **options: Any) -> "Config":
        # The generated __init__ would reject an unknown name too, but without suggesting the right one.
        for name in options:
            if name in (*GENERATION_SETTINGS, "exact", "streamer", "cache", "past_key_values"):
                raise ValueError(f"{name!r} is not an option. Pass it to sfi_compile.generate as a keyword.")
            check_choice("option", name, [field.name for field in fields(cls)])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        def settle(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        check_choice("preset", self.preset, _PRESETS)
        for name, value in _PRESETS[self.preset].items():
            if getattr(self, name) is _FROM_PRESET:
                settle(name, value)
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        if isinstance(self.guard, str):
            check_choice("guard", self.guard, ["drift"])
        elif self.guard is not None:
            settle("guard", checked_number("guard", self.guard, 0, 1))
        settle("drift_limit", checked_number("drift_limit", self.drift_limit, 0))
        if self.max_interval is _FROM_PRESET:
            # Only the drift guard knows which heads can wait longer.
            settle("max_interval", 64 if self.guard == "drift" else 32)
        for name, least in _LEAST.items():
            settle(name, checked_integer(name, getattr(self, name), least))
        _check_selector(self.selector)
        if self.boundary_ids is not None:
            settle("boundary_ids", _checked_indices("boundary_ids", self.boundary_ids))
        settle("dense_layers", _checked_indices("dense_layers", self.dense_layers))
        is_name = isinstance(self.tokenizer, str | os.PathLike)
        if not (self.tokenizer is None or is_name or hasattr(self.tokenizer, "convert_ids_to_tokens")):
            raise ValueError(f"tokenizer must be a transformers tokenizer or its name, not {self.tokenizer!r}.")
        if not isinstance(self.strict, bool):
            raise ValueError(f"strict must be True or False, not {self.strict!r}.")


OPTION_NAMES = tuple(field.name for field in fields(Config))


def misplaced_option(name: str, taker: str) -> ValueError:
    return ValueError(f"{name!r} belongs in options: pass options={{{name!r}: ...}} to {taker}.")


def as_config(options: Config | Mapping[str, Any] | None) -> Config:
    if isinstance(options, Config):
        return options
    if options is not None and not isinstance(options, Mapping):
        raise ValueError(f"options must be a dict or a sfi_compile.Config, not {options!r}.")
    return Config(**{str(name): value for name, value in (options or {}).items()})


def check_dense_layers(config: Config, last: int) -> None:
    if beyond := [number for number in config.dense_layers if number > last]:
        raise ValueError(f"dense_layers names layer {beyond[0]}, but the last attention layer is {last}.")


def _check_selector(selector: Any) -> None:
    if isinstance(selector, type):
        raise ValueError(f"selector must be an object, not a class. Write {selector.__name__}().")
    if not callable(selector) and not isinstance(selector, LookaheadSelector | PaperSelector):
        check_choice("selector", selector, NAMED_SELECTORS)
    if callable(selector) and not _takes_one_argument(selector):
        raise ValueError(f"selector must take one argument, a sfi_compile.SlowStep, and {selector!r} does not.")
    try:
        hash(selector)
    except TypeError:
        raise ValueError(f"selector must be hashable, as a function or a frozen dataclass is: {selector!r}.") from None


def _takes_one_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(None)
    except ValueError:  # it does not say
        return True
    except TypeError:
        return False
    return True


def _checked_indices(name: str, values: Any) -> tuple[int, ...]:
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise ValueError(f"{name} must be a list of integers, not {values!r}.")
    return tuple(sorted({checked_integer(f"Each of {name}", value, 0) for value in values}))
