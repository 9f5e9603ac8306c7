"""`sfi serve`."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from sfi_compile.checks import first_line
from sfi_compile.cli import flags
from sfi_compile.instruments import PRIVATE_ENVIRONMENT, check_vllm, choosing_flags, exact_flags, serve_command


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "serve",
        help="start vLLM's OpenAI-compatible server with SFI",
        usage="sfi serve MODEL [SFI options] [vLLM's flags]",
        epilog="All other arguments go to `vllm serve`; `vllm serve --help` lists them. Without --host, it listens "
        "only on this machine. With one, also pass --api-key.",
        allow_abbrev=False,
    )
    parser.set_defaults(run=_serve, passed_on=[])
    parser.add_argument("--additional-config", "--additional_config", type=_json_object, help=argparse.SUPPRESS)
    parser.add_argument("--attention-backend", "--attention_backend", help=argparse.SUPPRESS)
    parser.add_argument("--host", help="the address to listen on; default: 127.0.0.1")
    parser.add_argument("--exact", action="store_true", help="give the dense model's answers, by drafting with SFI")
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
    if arguments.exact:
        if any(
            flag.replace("_", "-").startswith(("--speculative-config", "--spec-", "-sc"))
            for flag in arguments.passed_on
        ):
            raise ValueError("--exact chooses the speculative method. Leave out one or the other.")
        own += exact_flags()
    if (host := arguments.host) is None and not _file_names_host(arguments.passed_on):
        host = "127.0.0.1"
    shows_progress = sys.stderr.isatty() or "--use-tqdm-on-load" in arguments.passed_on
    quiet = [] if shows_progress else ["--no-use-tqdm-on-load"]
    command = serve_command([*arguments.passed_on, *quiet, *(() if host is None else ("--host", host)), *own])
    # Whoever gives vLLM an address of its own has workers on several machines.
    names = ["VLLM_NO_USAGE_STATS"] if "VLLM_HOST_IP" in os.environ else PRIVATE_ENVIRONMENT
    for name in names:
        os.environ.setdefault(name, PRIVATE_ENVIRONMENT[name])
    os.execv(command[0], command)


def _file_names_host(passed_on: list[str]) -> bool:
    """Whether vLLM's --config names a host, which a flag would override."""
    import yaml

    parser = argparse.ArgumentParser(prog="sfi serve", add_help=False, allow_abbrev=False)
    parser.add_argument("--config", type=Path)
    if (path := parser.parse_known_args(passed_on)[0].config) is None:
        return False
    try:
        settings = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not YAML: {first_line(error)}") from None
    return isinstance(settings, dict) and settings.get("host") is not None
