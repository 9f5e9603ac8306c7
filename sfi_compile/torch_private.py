"""Every use of torch's private API, so that a new torch release can break only this file."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import convert_frame, eval_frame
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._dynamo.backends import registry
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import detect_fake_mode
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

_RECOMPILE_LIMIT = 1024  # a block that is compiled on its own takes several graphs for each layer
TRACING_ERRORS = (torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError, torch._dynamo.exc.TorchRuntimeError)


def example_value(node: Any) -> Any:
    """The fake value that Dynamo traced for a node, or None."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def write_count(node: fx.Node) -> int:
    """How often the whole graph writes to the memory behind a node."""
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


def input_expression(node: fx.Node) -> str:
    """How the traced code reaches a graph input, such as `L['cache'].layers[3].keys`."""
    return str(getattr(getattr(node, "_dynamo_source", None), "name", ""))


def owners_of(node: fx.Node) -> Iterator[Any]:
    """While Dynamo compiles: the objects through which the traced code reaches a graph input, innermost first."""
    source = getattr(node, "_dynamo_source", None)
    while (source := getattr(source, "base", None)) is not None:
        yield _traced_value(source.name)


def reads_training_mode() -> bool:
    """While Dynamo compiles: True if the traced code asked a module whether it is training, and it is."""
    names = {guard.name for guard in InstructionTranslator.current_tx().output.guards}
    return any(_traced_value(name) is True for name in names if name.endswith(".training"))


def _traced_value(expression: str) -> Any:
    output = InstructionTranslator.current_tx().output
    # Some expressions call helpers that only guards know.
    with contextlib.suppress(NameError, AttributeError, LookupError, SyntaxError):
        return eval(expression, {"L": output.local_scope, "G": output.global_scope})


def borders_on_graph_break(graph_module: fx.GraphModule) -> bool:
    if getattr(getattr(graph_module, "compile_subgraph_reason", None), "graph_break", False):
        return True
    with contextlib.suppress(AttributeError):  # Dynamo is no longer compiling
        return InstructionTranslator.current_tx().f_code.co_name.startswith("torch_dynamo_resume_in")
    return False


def module_calls() -> Iterator[tuple[torch.nn.Module, tuple, dict[str, Any]]]:
    """The calls of modules that this thread is in, innermost first, with their arguments."""
    frame: FrameType | None = sys._getframe()
    while frame := frame.f_back if frame else None:
        if frame.f_code.co_name in ("_wrapped_call_impl", "__call__"):
            variables = frame.f_locals
            if isinstance(module := variables.get("self"), torch.nn.Module):
                yield module, variables.get("args", ()), variables.get("kwargs", {})


def uncompiled_path(module_path: str) -> str:
    """As it would be if no module on the way had been wrapped by `torch.compile`."""
    return ".".join(part for part in module_path.split(".") if part != "_orig_mod")


def size_expression(size: Any) -> Any:
    """What a size stands for, equal for sizes that are known to be. None for anything else."""
    return size.node.expr if isinstance(size, torch.SymInt) else None


def compute_size(size: torch.SymInt, known: dict[Any, fx.Proxy]) -> Any:
    """Adds the nodes that compute a size from its symbols."""
    return sympy_interp(PythonReferenceAnalysis, known, size.node.expr)


def indexing_under_vmap() -> contextlib.AbstractContextManager:
    return TransformGetItemToIndex()


def is_plain_tensor(value: Any) -> bool:
    return type(value) is torch._subclasses.FakeTensor and value.layout == torch.strided


def has_data_dependent_sizes(graph: fx.Graph) -> bool:
    return any(node.meta.get("unbacked_bindings") for node in graph.nodes)


def have_addresses(values: Sequence[Any], addresses: list[int | None], indices: list[int]) -> bool:
    """True if each of `indices` names a tensor in `values` at its address. Only torch's CUDA builds have this."""
    return torch._C._tensors_data_ptrs_at_indices_equal(list(values), addresses, indices)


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
    fake_mode = detect_fake_mode([example_value(node) for node in inputs])
    assert fake_mode is not None
    with graph.inserting_after(inputs[-1]):
        node = graph.placeholder(name)
    node.target = node.name  # only the name is made unique, but the target becomes the argument
    node.meta["example_value"] = fake_mode.from_tensor(example, static_shapes=True)
    setattr(node, "_dynamo_source", None)  # noqa: B010
    return node


def inductor_mode_options(mode: str | None) -> dict[str, Any]:
    return dict(torch._inductor.list_mode_options(mode or "default"))


def inductor_modes() -> list[str]:
    return list(torch._inductor.list_mode_options())


def compile_with_inductor(
    graph_module: fx.GraphModule, example_inputs: Sequence[Any], options: dict[str, Any], ops_version: str
) -> Callable[..., Any]:
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx

    # This setting is part of the cache key, so a change to our ops cannot meet code compiled for the old ones.
    versions = {**config.unsafe_marked_cacheable_functions, "sfi_compile": ops_version}
    patches = {**options, "unsafe_marked_cacheable_functions": versions}
    compiled: Any = compile_fx(graph_module, example_inputs, config_patches=patches)
    return compiled


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    """Register, whether this import came from the user or from Dynamo loading the entry point."""
    # In the second case Dynamo already lists the name, and registers it itself; twice would assert.
    if registry._BACKENDS.get(name) is None and name not in registry._COMPILER_FNS:
        registry.register_backend(backend, name=name)


class _WithoutRecompileLimit:
    """Dynamo's frame callback, made to go on compiling where it would run the frame eagerly, and so dense."""

    def __init__(self, callback: Callable[..., Any]) -> None:
        self._torchdynamo_orig_backend = callback

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        config = torch._dynamo.config
        limit = max(config.recompile_limit, config.accumulated_recompile_limit, _RECOMPILE_LIMIT)
        settings = {"recompile_limit": limit, "accumulated_recompile_limit": limit, "fail_on_recompile_limit_hit": True}
        with convert_frame.compile_lock, config.patch(settings):
            return self._torchdynamo_orig_backend(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_torchdynamo_orig_backend"), name)


def compile_whole(function: Callable[..., Any], backend: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` with `fullgraph=True`, for a function that many models share."""
    context: Any = torch._dynamo.optimize(backend, nopython=True)
    context.callback = _WithoutRecompileLimit(context.callback)
    return context(function)


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def hook_torch_compile(
    backend: Callable[..., Any],
    settle_options: Callable[..., Any],
    make_generate: Callable[..., Callable[..., Any]],
) -> None:
    """Close the gaps through which something compiled with `backend` would run dense. Other backends see no change.

    `settle_options` gets the backend's keywords as soon as `torch.compile` is called, and returns the options to keep.
    `make_generate` gets a module, its compiled call, and a function that gives any other module's. It returns the
    compiled module's `generate`.
    """
    context_type: Any = eval_frame._TorchDynamoContext
    module_type: Any = eval_frame.OptimizedModule
    apply_context, initialize_module = context_type.__call__, module_type._initialize

    def backend_keywords(context: Any) -> dict[str, Any] | None:
        wrapper: Any = eval_frame.innermost_backend(context.callback)
        return wrapper.kwargs if getattr(wrapper, "compiler_fn", None) is backend else None

    @functools.wraps(apply_context)
    def apply(context: Any, target: Any) -> Any:
        keywords = backend_keywords(context)
        if keywords is None:
            return apply_context(context, target)
        keywords["options"] = settle_options(**keywords)
        if not isinstance(context.callback, _WithoutRecompileLimit):
            context.callback = _WithoutRecompileLimit(context.callback)
        compiled = apply_context(context, target)
        # An enclosing torch.compile, such as the one transformers adds for a static cache, would inline the
        # function and compile it with its own backend. This makes it call the function instead.
        if "_torchdynamo_inline" in vars(compiled) and not isinstance(compiled, type):
            del compiled._torchdynamo_inline
            compiled._torchdynamo_disable = True
            compiled._torchdynamo_disable_msg = "it is compiled with the sfi backend"
            compiled.sfi_options = keywords["options"]
        return compiled

    @functools.wraps(initialize_module)
    def initialize(compiled: Any) -> None:
        initialize_module(compiled)
        if backend_keywords(compiled.dynamo_ctx) is None:
            return
        generate = getattr(compiled._orig_mod, "generate", None)
        if callable(generate) and not isinstance(generate, torch.nn.Module):
            context = compiled.dynamo_ctx
            vars(compiled)["generate"] = make_generate(
                compiled._orig_mod, compiled.forward, lambda module: context(module).forward
            )

    context_type.__call__, module_type._initialize = apply, initialize


def stand_in(module: torch.nn.Module, call: Callable[..., Any] | None) -> Any:
    """An object that shares everything with `module`, except that calling it runs `call`."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _compiled_call_impl=call)
    return twin


def replace_child(twin: torch.nn.Module, name: str, child: torch.nn.Module) -> None:
    """In a stand-in alone, which shares its table of children with the original."""
    vars(twin)["_modules"] = {**twin._modules, name: child}


def uncompiled(module: Any) -> tuple[Any, Any]:
    """The module without any `torch.compile` that was applied to it, and the options that the sfi backend got."""
    calls = [module.forward]
    while isinstance(module, eval_frame.OptimizedModule):
        module = module._orig_mod
    forward = vars(module).get("forward")
    calls += [module._compiled_call_impl, forward]
    if module._compiled_call_impl is not None or hasattr(forward, "_torchdynamo_orig_callable"):
        module = stand_in(module, None)
        if forward is not None:
            vars(module)["forward"] = getattr(forward, "_torchdynamo_orig_callable", forward)
    return module, next((call.sfi_options for call in calls if hasattr(call, "sfi_options")), None)


def attention_with_log_sums(
    query: Tensor, keys: Tensor, values: Tensor, is_causal: bool, scale: float | None, is_large: bool
) -> tuple[Tensor, Tensor]:
    """Unmasked SDPA, and each query's log-sum-exp [B, H, T]. cuDNN plans each shape anew, so it needs `is_large`."""
    aten, cuda, operands = torch.ops.aten, torch.backends.cuda, (query, keys, values)
    keywords = {"is_causal": is_causal, "scale": scale}
    if query.is_cpu:
        return aten._scaled_dot_product_flash_attention_for_cpu(*operands, **keywords)
    parameters = cuda.SDPAParams(*operands, None, 0.0, is_causal, False)
    if (
        is_large
        and torch.cuda.get_device_capability(query.device) >= (9, 0)
        and cuda.can_use_cudnn_attention(parameters)
    ):
        results = aten._scaled_dot_product_cudnn_attention(*operands, None, True, **keywords)
    elif cuda.can_use_flash_attention(parameters) and query.shape[3] % 8 == 0:
        results = aten._scaled_dot_product_flash_attention(*operands, **keywords)
    else:
        results = aten._scaled_dot_product_efficient_attention(*operands, None, True, **keywords)
    # Some kernels pad the log-sums, or give them a last axis.
    return results[0], results[1].flatten(2)[:, :, : query.shape[2]]
