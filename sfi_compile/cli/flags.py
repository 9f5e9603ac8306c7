"""The flags that the commands share."""

import argparse
import pkgutil
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import torch

from sfi_compile import Config
from sfi_compile.checks import first_line


def _guard(text: str) -> str | float | None:
    if text.lower() in ("none", "off"):
        return None
    return text if text.isalpha() else float(text)


def _switch(text: str) -> bool:
    if text not in ("on", "off"):
        raise argparse.ArgumentTypeError(f"must be on or off, not {text!r}")
    return text == "on"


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
    "preset": (str, "default, fast, classic or paper"),
    "sink": (int, "first positions that are always read"),
    "recent": (int, "last positions that are always read"),
    "selected": (int, "positions that each head selects"),
    "tolerance": (float, "the share of attention that one drawn position may stand for; 0 always draws --selected"),
    "scan": (str, "what a slow step reads: sketch or keys"),
    "sketch_bits": (int, "2 or 4"),
    "selection": (str, "sample or top_k"),
    "reuse": (_switch, "on keeps a selection for fast steps; off selects at every step"),
    "max_interval": (int, "most steps between a head's slow steps"),
    "min_interval": (int, "fewest steps before the trigger counts"),
    "trigger": (str, "sentence_start, boundary or interval"),
    "guard": (_guard, "drift, none, or the far guard's limit from 0 to 1"),
    "drift_limit": (float, "lower is nearer to dense, with more slow steps"),
    "selector": (_selector, "lookahead, paper, or your own as module:name"),
    "layout": (str, "indexed or packed"),
    "dense_layers": (_layer_list, "layers to leave dense, such as 0,1"),
    "compiler": (str, "auto, inductor or eager"),
}
# argparse names the type in its message for a bad value.
_guard.__name__, _layer_list.__name__ = "number", "list of integers"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def count(text: str) -> int:
    return 0 if text == "0" else positive(text)


def _budget(text: str) -> dict[str, int]:
    selected, _, recent = text.partition(",")
    if not (selected.isdecimal() and recent.isdecimal()):
        raise argparse.ArgumentTypeError(f"must be two integers such as 200,64, not {text!r}")
    return {"selected": int(selected), "recent": int(recent)}


def add_also_flag(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--also", metavar="SELECTED,RECENT", type=_budget, action="append", default=[], help=meaning)


def configs_of(arguments: argparse.Namespace) -> list[Config]:
    """The options, and then the same with each other budget."""
    config = config_of(arguments)
    return list(dict.fromkeys([config, *(replace(config, **budget) for budget in arguments.also)]))


def fields_of(request: type, arguments: argparse.Namespace) -> Any:
    return request(**{field.name: getattr(arguments, field.name) for field in fields(request)})


def add_shared_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="default: cuda if there is one, otherwise cpu")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="default: bfloat16 on a GPU that has it, float16 on another, and float32 on a CPU",
    )
    add_option_flags(parser)


def add_option_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("SFI options")
    for name, (parse, meaning) in _OPTIONS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=parse, default=argparse.SUPPRESS, help=meaning)


def options_of(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in _OPTIONS}


def config_of(arguments: argparse.Namespace) -> Config:
    config = Config(**options_of(arguments))
    return replace(config, selector=_failing_in_one_line(config.selector)) if callable(config.selector) else config


def _failing_in_one_line(selector: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def select(step: Any) -> Any:
        try:
            return selector(step)
        except Exception as error:  # the user's own code
            raise ValueError(
                f"The selector {select.__name__} raised {type(error).__name__}: {first_line(error)}"
            ) from None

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
