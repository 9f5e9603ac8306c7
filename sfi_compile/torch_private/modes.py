"""The thread's stack of torch function modes."""

import traceback
from collections.abc import Callable
from typing import TypeVar

import torch
from torch.overrides import TorchFunctionMode

from sfi_compile.torch_private.names import private

_Result = TypeVar("_Result")


def run_under(mode: TorchFunctionMode, work: Callable[[], _Result]) -> _Result:
    """Runs `work` as in a `with` block, but Ctrl-C cannot leave the mode on, where it would take later attention."""
    if torch.compiler.is_compiling():
        with mode:
            return work()
    names = "_len_torch_function_stack", "_push_on_torch_function_stack", "_pop_torch_function_stack"
    length, push, pop = (private(f"torch._C:{name}") for name in names)
    depth = length()
    try:
        push(mode)
        result = work()
        pop()
        return result
    except BaseException as error:
        if not isinstance(error, Exception):
            # torch takes a mode off in a generator. One that is left suspended puts it back whenever it is freed.
            traceback.clear_frames(error.__traceback__)
        while length() > depth:
            pop()
        raise


def outside(kind: type[TorchFunctionMode], work: Callable[[], _Result]) -> _Result:
    """Runs `work` without the innermost mode, if that is of this kind."""
    if not isinstance(mode := private("torch.overrides:_get_current_function_mode")(), kind):
        return work()
    private("torch._C:_pop_torch_function_stack")()
    try:
        return work()
    finally:
        private("torch._C:_push_on_torch_function_stack")(mode)
