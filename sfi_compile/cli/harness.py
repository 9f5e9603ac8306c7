"""`sfi lm-eval`."""

import argparse
import importlib
import sys
from functools import partialmethod
from typing import Any

from sfi_compile import report


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "lm-eval",
        help="run lm-evaluation-harness's tasks through sfi_compile.generate",
        usage="sfi lm-eval --model_args pretrained=MODEL,preset=PRESET --tasks TASKS [the harness's flags]",
        epilog="All arguments go to `lm-eval run --model sfi`; `lm-eval run --help` lists them. That model takes the "
        "arguments of `hf`, SFI's options, and exact, drafts, cache_dtype and draft_weights.",
        allow_abbrev=False,
    )
    parser.set_defaults(run=_run, passed_on=[])


def _run(arguments: argparse.Namespace) -> int:
    try:
        importlib.import_module("sfi_compile.evaluation.harness")
    except ImportError as error:
        raise ValueError(f"{error}. Install the harness with: pip install 'lm-eval[hf]'") from None
    from lm_eval.__main__ import cli_evaluate
    from tqdm import tqdm

    # Bars that the harness always shows are then shown only on a terminal.
    tqdm.__init__ = partialmethod(tqdm.__init__, disable=None)
    before, sys.argv = sys.argv, ["lm-eval", "run", "--model", "sfi", *arguments.passed_on]
    try:
        with report() as counts:
            cli_evaluate()
    finally:
        sys.argv = before
    print(counts)
    # Rows that read a prefix together read less, but skip nothing.
    if skipped_nothing := counts.method not in ("dense", "exact") and max(counts.kv_read_share, counts.slow_share) >= 1:
        print("SFI skipped nothing, so this score says nothing about it. Use longer tasks.", file=sys.stderr)
    return int(skipped_nothing)
