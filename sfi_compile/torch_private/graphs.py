"""What Dynamo leaves on a graph's nodes, and the edits that AOTAutograd accepts."""

import contextlib
from typing import Any

import torch
from torch import Tensor, fx

from sfi_compile.torch_private.names import private


def example_value(node: Any) -> Any:
    """The fake value that Dynamo traced for a node, or None."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def version_of(node: fx.Node) -> int:
    """How many of the whole graph's writes to a node torch has counted. Views share a count, but `.data` does not."""
    if not isinstance(value := example_value(node), Tensor) or not value._version:
        return 0
    # Dynamo moves the fake of an input that starts inside its storage into place, which counts as a write.
    offset = _root(value).storage_offset() if is_plain_tensor(value) else 0
    if isinstance(offset, int) and not offset:
        return value._version
    inputs = map(example_value, node.graph.find_nodes(op="placeholder"))
    return value._version - any(isinstance(each, Tensor) and _root(each) is _root(value) for each in inputs)


def _root(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_data_attribute(node: fx.Node) -> bool:
    return node.target is private("torch._C._autograd:_get_data_attr")


def is_builtin_op(target: Any) -> bool:
    """Whether it is one of torch's own among the entries of `torch.ops`."""
    if isinstance(target, private("torch._ops:HigherOrderOperator")):
        return target is getattr(torch.ops.higher_order, target.name(), None)
    return bool(_overloads(target)) and str(target).startswith("aten.")


def declared_writes(node: fx.Node) -> list[Any]:
    """The arguments that an op's schema lets it change. A Triton kernel may change any."""
    if getattr(node.target, "__name__", "") == "triton_kernel_wrapper_mutation":
        return list(node.all_input_nodes)
    schemas = [overload._schema for overload in _overloads(node.target)]
    return [
        node.args[place] if place < len(node.args) and not each.kwarg_only else node.kwargs.get(each.name)
        for schema in schemas
        for place, each in enumerate(schema.arguments)
        if each.alias_info is not None and each.alias_info.is_write
    ]


def _overloads(target: Any) -> list[Any]:
    if isinstance(target, private("torch._ops:OpOverloadPacket")):
        return [getattr(target, name) for name in target.overloads()]
    return [target] if isinstance(target, private("torch._ops:OpOverload")) else []


def input_expression(node: fx.Node) -> str:
    """How the traced code reaches a graph input, such as `L['cache'].layers[3].keys`."""
    return str(getattr(getattr(node, "_dynamo_source", None), "name", ""))


def size_expression(size: Any) -> Any:
    """What a size stands for, equal for sizes that are known to be. None for anything else."""
    return size.node.expr if isinstance(size, torch.SymInt) else None


def compute_size(size: torch.SymInt, known: dict[Any, fx.Proxy]) -> Any:
    """Adds the nodes that compute a size from its symbols."""
    analysis = private("torch.utils._sympy.reference:PythonReferenceAnalysis")
    return private("torch.utils._sympy.interp:sympy_interp")(analysis, known, size.node.expr)


def indexing_under_vmap() -> contextlib.AbstractContextManager:
    return private("torch._dynamo._trace_wrapped_higher_order_op:TransformGetItemToIndex")()


def is_plain_tensor(value: Any) -> bool:
    return type(value) is private("torch._subclasses:FakeTensor") and value.layout == torch.strided


def has_data_dependent_sizes(graph: fx.Graph) -> bool:
    return any(node.meta.get("unbacked_bindings") for node in graph.nodes)


def changes_modes(node: fx.Node) -> bool:
    """Whether it is a switch, such as that of gradients, that nothing in the graph ties to the one that undoes it."""
    name, module = (str(getattr(node.target, each, "")) for each in ("__name__", "__module__"))
    return module.startswith("torch") and name.lstrip("_").startswith(("set_", "push_", "pop_", "vmap_"))


def copy_graph_module(original: fx.GraphModule) -> tuple[fx.GraphModule, dict[fx.Node, fx.Node]]:
    """A copy that AOTAutograd accepts in place of the original, and the map from old nodes to new."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    graph.output(graph.graph_copy(original.graph, copies))
    for node in original.graph.find_nodes(op="placeholder"):
        setattr(copies[node], "_dynamo_source", getattr(node, "_dynamo_source", None))  # noqa: B010
    copy = fx.GraphModule(original, graph)
    copy.meta.update(original.meta)
    for name in ("_param_name_to_source", "_source_to_user_stacks"):
        if hasattr(original, name):
            setattr(copy, name, getattr(original, name))
    return copy, copies


def append_input(graph: fx.Graph, name: str, example: Tensor) -> fx.Node:
    inputs = graph.find_nodes(op="placeholder")
    fake_mode = private("torch._guards:detect_fake_mode")([example_value(node) for node in inputs])
    assert fake_mode is not None
    with graph.inserting_after(inputs[-1]):
        node = graph.placeholder(name)
    node.target = node.name  # only the name is made unique, but the target becomes the argument
    node.meta["example_value"] = fake_mode.from_tensor(example, static_shapes=True)
    setattr(node, "_dynamo_source", None)  # noqa: B010
    return node
