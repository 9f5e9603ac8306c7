"""`sfi serve`."""

import argparse
import json
import os
from typing import Any

from sfi_compile.cli import flags
from sfi_compile.instruments import check_vllm, choosing_flags, serve_command


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "serve",
        help="start vLLM's OpenAI-compatible server with SFI",
        usage="sfi serve MODEL [SFI options] [vLLM's flags]",
        epilog="All other arguments go to `vllm serve`; `vllm serve --help` lists them.",
        allow_abbrev=False,
    )
    parser.set_defaults(run=_serve, passed_on=[])
    parser.add_argument("--additional-config", "--additional_config", type=_json_object, help=argparse.SUPPRESS)
    parser.add_argument("--attention-backend", "--attention_backend", help=argparse.SUPPRESS)
    flags.add_option_flags(parser)


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a JSON object, not {text!r}")


def _serve(arguments: argparse.Namespace) -> None:
    check_vllm()
    if not arguments.passed_on:
        raise ValueError("Name a model: sfi serve MODEL.")
    if arguments.attention_backend not in (None, "SFI"):
        raise ValueError("sfi serve chooses the attention backend. For another, run vllm serve.")
    own = choosing_flags(flags.options_of(arguments), arguments.additional_config)
    command = serve_command([*arguments.passed_on, *own])
    os.execv(command[0], command)
