"""The backend's options."""

import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from sfi_compile.checks import check_choice, checked_integer, checked_number
from sfi_compile.selectors import NAMED_SELECTORS, LookaheadSelector, PaperSelector, Selector

# What a slow step reads, how it selects, and whether fast steps follow it.
_SAMPLED: dict[str, Any] = {"scan": "sketch", "sketch_bits": 2, "selection": "sample", "reuse": False}
_CLASSIC: dict[str, Any] = {"scan": "keys", "sketch_bits": 2, "selection": "top_k", "reuse": True}
_SCHEDULE = {"trigger": "sentence_start", "guard": "drift", "min_interval": 4, "drift_limit": 0.15}
_SHARED = {**_SCHEDULE, "selected": 2048, "selector": "lookahead", "layout": "indexed"}
PRESETS: dict[str, dict[str, Any]] = {
    "default": _SHARED | _SAMPLED | {"selected": 3072},
    "fast": _SHARED | _SAMPLED | {"selected": 1536},
    "classic": _SHARED | _CLASSIC,
    "paper": _SHARED | _CLASSIC | {"trigger": "boundary", "guard": None, "selector": "paper", "layout": "packed"},
}
_CHOICES = {
    "scan": ("sketch", "keys"),
    "selection": ("sample", "top_k"),
    "trigger": ("sentence_start", "boundary", "interval"),
    "layout": ("indexed", "packed"),
    "compiler": ("auto", "inductor", "eager"),
}
_LEAST = {"sink": 0, "recent": 1, "selected": 0, "max_interval": 1, "min_interval": 1}
_FROM_PRESET: Any = object()
PROCESSOR_SETTINGS = (  # which run between the loop's steps
    *("logits_processor", "prefix_allowed_tokens_fn", "no_repeat_ngram_size", "sequence_bias", "bad_words_ids"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
)
GENERATION_SETTINGS = (
    *("max_new_tokens", "max_length", "min_new_tokens", "min_length", "eos_token_id", "pad_token_id", "bos_token_id"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "num_return_sequences"),
    *("return_dict_in_generate", "output_logits", "output_scores", "generation_config", "prefill_chunk_size"),
    *("stop_strings", "stopping_criteria", "max_time", "renormalize_logits", "cancel", "progress", *PROCESSOR_SETTINGS),
    *("cache_dtype", "draft_weights"),
)


@dataclass(frozen=True, kw_only=True)
class Config:
    """The `options` of `torch.compile(model, backend="sfi", options=...)`. docs/reference.md explains each."""

    preset: str = "default"
    sink: int = 4
    recent: int = 256
    selected: int = _FROM_PRESET
    tolerance: float = 0.0001
    scan: str = _FROM_PRESET
    sketch_bits: int = _FROM_PRESET
    selection: str = _FROM_PRESET
    reuse: bool = _FROM_PRESET
    max_interval: int = _FROM_PRESET
    min_interval: int = _FROM_PRESET
    trigger: str = _FROM_PRESET
    guard: str | float | None = _FROM_PRESET
    drift_limit: float = _FROM_PRESET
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

        check_choice("preset", self.preset, PRESETS)
        method = _method_of(self)
        for name, value in (preset_for(self.preset, method["selection"]) | method).items():
            if name in _SAMPLED or getattr(self, name) is _FROM_PRESET:
                settle(name, value)
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        if isinstance(self.guard, str):
            check_choice("guard", self.guard, ["drift"])
        elif self.guard is not None:
            settle("guard", checked_number("guard", self.guard, 0, 1))
        settle("drift_limit", checked_number("drift_limit", self.drift_limit, 0))
        settle("tolerance", checked_number("tolerance", self.tolerance, 0, 1))
        if self.max_interval is _FROM_PRESET:
            settle("max_interval", _usual_interval(self.guard))
        for name, least in _LEAST.items():
            settle(name, checked_integer(name, getattr(self, name), least))
        _check_selector(self.selector)
        if self.boundary_ids is not None:
            settle("boundary_ids", _checked_indices("boundary_ids", self.boundary_ids))
        settle("dense_layers", _checked_indices("dense_layers", self.dense_layers))
        is_name = isinstance(self.tokenizer, str | os.PathLike)
        if not (self.tokenizer is None or is_name or hasattr(self.tokenizer, "convert_ids_to_tokens")):
            raise ValueError(f"tokenizer must be a transformers tokenizer or its name, not {self.tokenizer!r}.")
        for name in ("reuse", "strict"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if self.sketch_bits not in (2, 4):
            raise ValueError(f"sketch_bits must be 2 or 4, not {self.sketch_bits!r}.")
        settle("sketch_bits", int(self.sketch_bits))
        _check_method(self)


OPTION_NAMES = tuple(field.name for field in fields(Config))


def preset_for(name: str, selection: str) -> dict[str, Any]:
    """With top-K, the default has the classic budget."""
    return PRESETS["classic" if (name, selection) == ("default", "top_k") else name]


def with_top_k(config: Config) -> Config:
    """The same, but selecting by top-K in dense slow steps."""
    return replace(config, **_CLASSIC)


def with_sampling(config: Config) -> Config:
    """The default method, with the same sizes."""
    kept = ("sink", "recent", "selected", "tolerance", "sketch_bits", "dense_layers", "compiler", "strict")
    return Config(**{name: getattr(config, name) for name in kept})


def _usual_interval(guard: Any) -> int:
    """Only the drift guard knows which heads can wait longer."""
    return 64 if guard == "drift" else 32


def _named_options(config: Config) -> dict[str, Any]:
    """Those that the caller chose. A copy, as `dataclasses.replace` makes, names only what differs from its preset."""
    preset = PRESETS[config.preset] | {"max_interval": _usual_interval(PRESETS[config.preset]["guard"])}
    given = {name: getattr(config, name) for name in preset if getattr(config, name) is not _FROM_PRESET}
    if len(given) < len(preset):
        return given
    changed = {name for name in preset if given[name] != preset[name]}
    return {name: given[name] for name in (changed if changed.isdisjoint(_SAMPLED) else {*changed, *_SAMPLED})}


def _needs_top_k(options: Mapping[str, Any]) -> str | None:
    """The first of these options that works only with top-K from dense slow steps."""
    selector = options.get("selector", "lookahead")
    if selector != "lookahead" and not isinstance(selector, LookaheadSelector):
        return "A selector other than look-ahead"
    if options.get("layout") == "packed":
        return "The packed layout"
    return None if isinstance(options.get("guard"), str | None) else "The far guard"


def _method_of(config: Config) -> dict[str, Any]:
    """Options about reuse mean the classic method, unless the caller also chose another."""
    named = _named_options(config)
    chosen = {name: value for name, value in named.items() if name in _SAMPLED}
    about_reuse = [name for name in named if name in (*_SCHEDULE, "max_interval")]
    is_classic = _needs_top_k(named) or (not chosen and (about_reuse or "selector" in named))
    method = {name: (_CLASSIC if is_classic else PRESETS[config.preset])[name] for name in _SAMPLED} | chosen
    if "reuse" not in chosen:
        method["reuse"] |= method["scan"] == "keys" or bool(about_reuse)
    elif method["reuse"] is False and about_reuse and config.max_interval != 1:
        raise ValueError(f"{min(about_reuse)} says when a selection is made anew, so it needs reuse=True.")
    return method


def _check_method(config: Config) -> None:
    if (option := _needs_top_k(vars(config))) and (config.scan, config.selection) != ("keys", "top_k"):
        raise ValueError(f"{option} needs scan='keys' and selection='top_k'.")
    if config.scan == "keys" and config.sketch_bits != 2:
        raise ValueError("sketch_bits needs scan='sketch'.")
    if config.scan == "keys" and not config.reuse:
        raise ValueError("With scan='keys' and reuse=False every step would be dense. For that, pass max_interval=1.")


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
