"""What Dynamo knows only while it compiles."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import fx

from sfi_compile.torch_private.modules import calling_frames
from sfi_compile.torch_private.names import private


def tracing_errors() -> tuple[type[Exception], ...]:
    names = "Unsupported", "UserError", "TorchRuntimeError", "InternalTorchDynamoError"
    return tuple(private(f"torch._dynamo.exc:{name}") for name in names)


def owners_of(node: fx.Node) -> Iterator[Any]:
    """The objects through which the code that Dynamo is tracing reaches a graph input, innermost first."""
    return map(_traced_value, _owner_expressions(node))


def later_owners_of(node: fx.Node) -> Callable[[], list[Any]]:
    """A function that gives `owners_of` while the graph runs. Each call of the traced code may have other objects."""
    expressions, code = list(_owner_expressions(node)), _translator().f_code
    place = code.co_filename, code.co_name

    def owners() -> list[Any]:
        frame = next(
            (each for each in calling_frames() if (each.f_code.co_filename, each.f_code.co_name) == place), None
        )
        return [_value_of(each, frame.f_locals, frame.f_globals) for each in expressions] if frame else []

    return owners


def _owner_expressions(node: fx.Node) -> Iterator[str]:
    source = getattr(node, "_dynamo_source", None)
    while (source := getattr(source, "base", None)) is not None:
        yield source.name


def reads_training_mode() -> bool:
    """Whether the code that Dynamo is tracing asked a module whether it is training, and it is."""
    names = {guard.name for guard in _translator().output.guards}
    return any(_traced_value(name) is True for name in names if name.endswith(".training"))


def changed_objects() -> list[str]:
    """The Python objects from outside that the code that Dynamo is tracing changes, as expressions."""
    effects = _translator().output.side_effects
    kinds = tuple(private(f"torch._dynamo.variables.base:{kind}MutationExisting") for kind in ("Attribute", "Value"))
    # Entering a torch function mode and leaving it again counts as a change to their stack.
    modes = private("torch._dynamo.variables.torch_function:TorchFunctionModeStackVariable")
    tracked = (each for each in effects.id_to_variable.values() if type(each) is not modes)
    existing = (each for each in tracked if isinstance(each.mutation_type, kinds))
    written = {str(getattr(each.source, "name", each)): each for each in existing if effects.is_modified(each)}
    return [name for name, each in written.items() if not _restores(name, effects.store_attr_mutations.get(each))]


def _restores(expression: str, attributes: dict[str, Any] | None) -> bool:
    """Whether all that is stored ends as the constant that it was, like a flag that a call sets and resets."""
    if not attributes or isinstance(owner := _traced_value(expression), Collection):
        return False
    return all(
        value.is_python_constant() and value.as_python_constant() is getattr(owner, name, ...)
        for name, value in attributes.items()
    )


def borders_on_graph_break(graph_module: fx.GraphModule) -> bool:
    if getattr(getattr(graph_module, "compile_subgraph_reason", None), "graph_break", False):
        return True
    with contextlib.suppress(AttributeError):  # Dynamo is no longer compiling
        return _translator().f_code.co_name.startswith("torch_dynamo_resume_in")
    return False


def _traced_value(expression: str) -> Any:
    return _value_of(expression, _translator().output.local_scope, _translator().output.global_scope)


def _value_of(expression: str, local_scope: Any, global_scope: Any) -> Any:
    # Some expressions call helpers that only guards know.
    with contextlib.suppress(NameError, AttributeError, LookupError, SyntaxError):
        return eval(expression, {"L": local_scope, "G": global_scope})


def _translator() -> Any:
    return private("torch._dynamo.symbolic_convert:InstructionTranslator").current_tx()
