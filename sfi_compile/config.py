"""The backend's options."""

import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import InitVar, dataclass, fields
from typing import Any

from sfi_compile.checks import check_choice, checked_integer, checked_number
from sfi_compile.selectors import PaperSelector, Selector

_METHODS = {"default": "sampled", "fast": "sampled", "paper": "slow-fast", "dense": "dense"}
_PAPER_OPTIONS = {"min_interval": 4, "trigger": "boundary", "selector": "paper", "layout": "packed"}
# What each preset gives the options that are None.
PRESETS: dict[str, dict[str, Any]] = {
    "default": {"selected": 3072, "prefill_limit": 5e-5},
    "fast": {"selected": 1536, "prefill_limit": 1.5e-4},
    "paper": {"selected": 2048, "prefill_limit": 5e-5, "max_interval": 32, **_PAPER_OPTIONS},
    "dense": {"selected": 3072, "prefill_limit": 5e-5, "max_interval": 1},
}
MODEL_DTYPE, LOW_BIT_DTYPES = "model", ("k6v6", "k8v6")
CACHE_DTYPES = MODEL_DTYPE, *LOW_BIT_DTYPES
_CHOICES = {"trigger": ("sentence_start", "boundary", "interval"), "layout": ("indexed", "packed")}
_LEAST = {"sink": 0, "recent": 1, "selected": 0, "max_interval": 1, "min_interval": 1}
PROCESSOR_SETTINGS = (  # which run between the loop's steps
    *("logits_processor", "prefix_allowed_tokens_fn", "no_repeat_ngram_size", "sequence_bias", "bad_words_ids"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
)
GENERATION_SETTINGS = (
    *("max_new_tokens", "max_length", "min_new_tokens", "min_length", "eos_token_id", "pad_token_id", "bos_token_id"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "num_return_sequences"),
    *("return_dict_in_generate", "output_logits", "output_scores", "generation_config", "prefill_chunk_size"),
    *("stop_strings", "stopping_criteria", "max_time", "renormalize_logits", "cancel", "progress", *PROCESSOR_SETTINGS),
    *("cache_dtype", "draft_weights", "drafts", "output_logprobs"),
)


@dataclass(frozen=True, kw_only=True, init=False)
class Config:
    """The `options` of `torch.compile(model, backend="sfi", options=...)`. docs/reference.md explains each."""

    # `dataclasses.replace` passes this after the changed options, and before those that it copies.
    copy_of: InitVar[Any] = property(lambda self: self)
    preset: str = "default"
    sink: int = 4
    recent: int = 256
    selected: int = None  # type: ignore[assignment]
    tolerance: float = 0.0001
    prefill: str | None = None  # None leaves it to the preset, which samples only where that is safe and pays
    prefill_limit: float = None  # type: ignore[assignment]
    max_interval: int | None = None
    min_interval: int | None = None
    trigger: str | None = None
    selector: str | Selector | None = None
    layout: str | None = None
    tokenizer: Any = None
    boundary_ids: Collection[int] | None = None
    dense_layers: Collection[int] = ()
    compiler: str = "auto"
    strict: bool = False

    def __init__(self, **options: Any) -> None:
        def settle(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        options = _named_among(options)
        check_choice("preset", preset := options.get("preset", "default"), PRESETS)
        for field in fields(self):
            value = options.get(field.name, field.default)
            settle(field.name, PRESETS[preset].get(field.name) if value is None else value)
        if preset != "paper" and (named := [name for name in _PAPER_OPTIONS if getattr(self, name) is not None]):
            raise ValueError(f"{named[0]} belongs to the paper's method, so it needs preset='paper', not {preset!r}.")
        if preset == "paper":
            _check_selector(self.selector)
            for name, choices in _CHOICES.items():
                check_choice(name, getattr(self, name), choices)
        if self.prefill is not None:
            check_choice("prefill", self.prefill, ("sampled", "dense"))
        if preset == "paper" and self.prefill == "sampled":
            raise ValueError("The paper's method has a dense prefill, so prefill='sampled' needs another preset.")
        settle("prefill_limit", checked_number("prefill_limit", self.prefill_limit, 0, 1))
        check_choice("compiler", self.compiler, ("auto", "inductor", "eager"))
        settle("tolerance", checked_number("tolerance", self.tolerance, 0, 1))
        for name, least in _LEAST.items():
            if getattr(self, name) is not None or name in ("sink", "recent"):
                settle(name, checked_integer(name, getattr(self, name), least))
        if self.boundary_ids is not None:
            settle("boundary_ids", _checked_indices("boundary_ids", self.boundary_ids))
        settle("dense_layers", _checked_indices("dense_layers", self.dense_layers))
        is_name = isinstance(self.tokenizer, str | os.PathLike)
        if not (self.tokenizer is None or is_name or hasattr(self.tokenizer, "convert_ids_to_tokens")):
            raise ValueError(f"tokenizer must be a transformers tokenizer or its name, not {self.tokenizer!r}.")
        if not isinstance(self.strict, bool):
            raise ValueError(f"strict must be True or False, not {self.strict!r}.")

    @property
    def method(self) -> str:
        """The preset's method. If every step is to be slow, any method is the dense one."""
        return "dense" if self.max_interval == 1 else _METHODS[self.preset]

    @property
    def why_no_codes(self) -> str | None:
        """Why it cannot read a low-bit cache, if it cannot."""
        return "the paper's method needs the model's own keys" if self.method == "slow-fast" else None

    def cache_dtype_on(self, device_type: str) -> str:
        """The preset's choice, where the cache is ours."""
        return LOW_BIT_DTYPES[0] if self.preset == "fast" and device_type == "cuda" else MODEL_DTYPE

    @property
    def watches_tokens(self) -> bool:
        return self.method == "slow-fast" and self.trigger != "interval"


OPTION_NAMES = tuple(field.name for field in fields(Config))


def _named_among(options: dict[str, Any]) -> dict[str, Any]:
    """The options that the caller chose. A copy leaves out what its original had from its preset."""
    named, inherited = {}, dict[str, Any]()
    for name, value in options.items():
        if name == "copy_of" and isinstance(value, Config):
            inherited = PRESETS[value.preset]
            continue
        if name in (*GENERATION_SETTINGS, "exact", "streamer", "cache", "past_key_values"):
            raise ValueError(f"{name!r} is not an option. Pass it to sfi_compile.generate as a keyword.")
        check_choice("option", name, OPTION_NAMES)
        if name not in inherited or value != inherited[name]:
            named[name] = value
    return named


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
    if not callable(selector) and not isinstance(selector, PaperSelector):
        check_choice("selector", selector, ["paper"])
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
