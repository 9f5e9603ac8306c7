"""What a node calls, and which of its arguments that changes."""

import operator
import types
from typing import Any

from torch import fx

from sfi_compile.torch_private.graphs import declared_writes, is_builtin_op

_PYTHON_HOMES = ("torch", "torch.functional", "torch.nn.functional", "torch._tensor")
_COMPILED_HOMES = ("torch", "_operator", "builtins")
_WRITERS = (
    *(operator.setitem, operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.iand, operator.ior),
    "__setitem__",
)
_READERS = (
    *(operator.and_, operator.or_, operator.not_, operator.is_),
    *("requires_grad_", "detach_", "share_memory_"),
)


def op_name(node: Any) -> str:
    """The name of what a node calls, the same for torch's method, function and ATen overload.

    Anybody else's function gets a name with a dot in it, so that it is never taken for torch's.
    """
    if not (name := bare_name(node)) or _is_torchs(node.target):
        return name
    home = getattr(node.target, "__globals__", {}).get("__name__") or getattr(node.target, "__module__", None)
    return f"{str(home).removeprefix('torch._ops.')}.{name}"


def bare_name(node: Any) -> str:
    """The name of what a node calls, whoever's it is. It says what a node resembles, and not what it computes."""
    if not isinstance(node, fx.Node) or node.op not in ("call_function", "call_method"):
        return ""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name.split(".")[0]


def is_foreign(node: fx.Node) -> bool:
    return op_name(node) != bare_name(node)


def _is_torchs(target: Any) -> bool:
    if isinstance(target, types.FunctionType):
        # Not its __module__, which functools.wraps copies.
        return target.__globals__.get("__name__") in _PYTHON_HOMES
    if isinstance(target, types.BuiltinFunctionType | types.MethodDescriptorType | types.WrapperDescriptorType):
        return str(getattr(target, "__objclass__", target).__module__).partition(".")[0] in _COMPILED_HOMES
    return isinstance(target, str) or is_builtin_op(target)


def written_by(node: fx.Node) -> list[fx.Node]:
    """The arguments that a node changes, as far as its name, its schema or an `out` tells."""
    name = bare_name(node)
    by_name = name.endswith("_") and not name.startswith("__") and node.target not in _READERS
    first = node.args[:1] if by_name or (name and node.target in _WRITERS) else ()
    written: dict[fx.Node, None] = {}
    fx.map_arg((first, node.kwargs.get("out"), declared_writes(node)), written.setdefault)
    return list(written)
