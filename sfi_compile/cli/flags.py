"""The flags that the commands share."""

import argparse
import pkgutil
from collections.abc import Callable
from typing import Any

import torch

from sfi_compile import Config
from sfi_compile.checks import first_line
from sfi_compile.config import CACHE_DTYPES


def names(text: str) -> list[str]:
    return [] if text == "none" else text.split(",")


def _layer_list(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


def _selector(text: str) -> Any:
    try:
        return pkgutil.resolve_name(text) if ":" in text else text
    except (ImportError, AttributeError) as error:
        raise argparse.ArgumentTypeError(f"cannot import {text}: {error}. Is its folder on PYTHONPATH?") from None


_OPTIONS: dict[str, tuple[Any, str]] = {
    "preset": (str, "default, fast, paper or dense"),
    "sink": (int, "first positions that are always read"),
    "recent": (int, "last positions that are always read"),
    "selected": (int, "positions that each head selects"),
    "tolerance": (float, "the share of attention that one drawn position may stand for; 0 always draws --selected"),
    "prefill": (str, "sampled or dense (default: the preset's choice)"),
    "prefill_limit": (float, "the variance that a sampled prefill may leave in a head's attention; less reads more"),
    "max_interval": (int, "most steps between a head's slow steps"),
    "min_interval": (int, "paper: fewest steps before the trigger counts"),
    "trigger": (str, "paper: sentence_start, boundary or interval"),
    "selector": (_selector, "paper: your own, as module:name"),
    "layout": (str, "paper: indexed or packed"),
    "dense_layers": (_layer_list, "layers to leave dense, such as 0,1"),
    "compiler": (str, "auto, inductor or eager"),
}
_layer_list.__name__ = "list of integers"  # argparse names the type in its message for a bad value


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def add_text_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", metavar="FILE", help="long prose (default: Python's language reference)")
    parser.add_argument("--code", metavar="FILE", help="long source code (default: modules of Python's own library)")


def add_shared_flags(parser: argparse.ArgumentParser) -> None:
    usual = 'default: k6v6 for the preset "fast" on a GPU, or else the model\'s'
    parser.add_argument("--cache-dtype", choices=CACHE_DTYPES, help=usual)
    parser.add_argument("--device", help="default: cuda if there is one, otherwise cpu")
    default = "default: bfloat16 on a GPU that has it, float16 on another, and float32 on a CPU"
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help=default)
    add_option_flags(parser)


def add_option_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("SFI options")
    for name, (parse, meaning) in _OPTIONS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=parse, default=argparse.SUPPRESS, help=meaning)


def options_of(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in _OPTIONS}


def checked_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options that the user named, once they have passed the checks of a Config."""
    options = options_of(arguments)
    if callable(Config(**options).selector):
        options["selector"] = _failing_in_one_line(options["selector"])
    return options


def _failing_in_one_line(selector: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def select(step: Any) -> Any:
        try:
            return selector(step)
        except Exception as error:  # the user's own code
            problem = f"{type(error).__name__}: {first_line(error)}"
            raise ValueError(f"The selector {select.__name__} raised {problem}") from None

    select.__name__ = getattr(selector, "__name__", repr(selector))
    return select


def placement_of(arguments: argparse.Namespace) -> tuple[torch.device, torch.dtype]:
    name = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"Cannot use the device {name!r}: {first_line(error).split('. ')[0]}") from None
    if device.type == "meta":
        raise ValueError("Cannot use the device 'meta': it holds no values. Use cpu or cuda.")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device, getattr(torch, arguments.dtype) if arguments.dtype else _default_dtype(device)


def _default_dtype(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
