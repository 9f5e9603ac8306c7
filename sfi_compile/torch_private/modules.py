"""The insides of `nn.Module`, and of the wrapper that `torch.compile` puts around one."""

import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch

from sfi_compile.torch_private.names import MissingName, private

_BUILT_IN = set(vars(torch.nn.Module())) - {"training"}
# Dynamo's way from a module through a wrapped forward, as accelerate makes them, back to that module.
_BACK_TO_SELF = re.compile(r"(^|\.)\w+(\.func|\.__wrapped__)*\.(__self__|args\[0\])")


def calling_frames() -> Iterator[FrameType]:
    """The frames that this thread is in, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame := frame.f_back if frame else None:
        yield frame


def arguments_under_no_grad(frame: FrameType) -> tuple[Callable[..., Any], tuple, dict[str, Any]]:
    """The function that runs in `frame` under `@torch.no_grad()`, and its arguments as they were passed."""
    variables = frame.f_back.f_locals if frame.f_back else {}
    if getattr(variables.get("func"), "__code__", None) is not frame.f_code or {"args", "kwargs"} - variables.keys():
        raise MissingName(f"the arguments of torch.no_grad's wrapper around {frame.f_code.co_name}")
    return variables["func"], variables["args"], variables["kwargs"]


def module_calls() -> Iterator[tuple[torch.nn.Module, tuple, dict[str, Any]]]:
    """The calls of modules that this thread is in, innermost first, with their arguments."""
    for frame in calling_frames():
        if frame.f_code.co_name in ("_wrapped_call_impl", "__call__"):
            variables = frame.f_locals
            if isinstance(module := variables.get("self"), torch.nn.Module):
                yield module, variables.get("args", ()), variables.get("kwargs", {})


def uncompiled_path(module_path: str) -> str:
    """The path as if no module on the way had been wrapped by `torch.compile`, or reached through its method."""
    parts = _BACK_TO_SELF.sub("", module_path).split(".")
    return ".".join(part for part in parts if part not in ("_orig_mod", ""))


def stand_in(module: torch.nn.Module, call: Callable[..., Any] | None) -> Any:
    """An object that shares everything with `module`, except that calling it runs `call`."""
    clone = object.__new__(type(module))
    vars(clone).update(vars(module), _compiled_call_impl=call)
    return clone


def replace_child(clone: torch.nn.Module, name: str, child: torch.nn.Module) -> None:
    """Replaces a child in a stand-in alone, which until then shares its table of children with the original."""
    vars(clone)["_modules"] = {**clone._modules, name: child}


def with_replaced(model: torch.nn.Module, by_path: dict[str, torch.nn.Module]) -> Any:
    """A stand-in for `model` that has those modules in place of its own."""
    if not by_path:
        return model
    root = stand_in(model, None)
    for path, module in by_path.items():
        parent, (*way, name) = root, path.split(".")
        for part in way:
            replace_child(parent, part, child := stand_in(parent._modules[part], None))
            parent = child
        replace_child(parent, name, module)
    return root


def devices_of(modules: Iterable[torch.nn.Module]) -> set[torch.device]:
    """The devices of the modules' own parameters. It is several times quicker than `parameters()`."""
    return {each.device for module in modules for each in module._parameters.values() if each is not None}


def parts_of(module: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any], list[Any]]:
    """A module's own children, what a checkpoint holds of it, its other attributes, and its forward hooks."""
    weights, others = module._parameters, {name: each for name, each in vars(module).items() if name not in _BUILT_IN}
    for name, buffer in module._buffers.items():
        if name in module._non_persistent_buffers_set:
            others[name] = buffer
        else:
            weights = {**weights, name: buffer}
    return module._modules, weights, others, [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def parameter_table(module: torch.nn.Module) -> Any:
    return module._parameters


def hook_of(module: torch.nn.Module, handle: Any) -> Callable[..., Any] | None:
    """The hook before a module's forward that `handle` would remove, if it is still there."""
    return module._forward_pre_hooks.get(handle.id)


def global_hooks() -> list[dict[int, Any]]:
    """Torch's own tables of the hooks that run before and after every module."""
    return [private(f"torch.nn.modules.module:_global_forward_{kind}") for kind in ("pre_hooks", "hooks")]


def without_hooks(module: torch.nn.Module) -> Any:
    """A stand-in for a module and all inside it, whose calls go straight to their `forward`."""
    clone = stand_in(module, None)
    children = {name: None if child is None else without_hooks(child) for name, child in module._modules.items()}
    own = weakref.proxy(clone)  # a cycle would keep the weights until a collection
    vars(clone).update(_modules=children, _compiled_call_impl=lambda *args, **kwargs: own.forward(*args, **kwargs))
    return clone


def identity_of(module: torch.nn.Module) -> tuple[int, int]:
    """A key that a module shares with its stand-ins, and that changes if the module gets another forward."""
    return id(module._parameters), id(vars(module).get("forward") or type(module).forward)


def compile_along(
    inner: torch.nn.Module, wrapper: torch.nn.Module, wrappers_call: Any, compile_function: Callable[[Any], Any]
) -> None:
    """Compiles the calls of `inner` in `wrapper.generate`, for as long as `wrappers_call` is in place."""
    if hasattr(inner._compiled_call_impl, "sfi_options"):
        return
    plain, outer, outer_call = inner._call_impl, weakref.ref(wrapper), weakref.ref(wrappers_call)
    earlier, compiled = inner._compiled_call_impl or plain, compile_function(plain)

    def is_on() -> bool:
        own, own_call = outer(), outer_call()
        if own is None or own_call is None or own_call not in (vars(own).get("forward"), own._compiled_call_impl):
            return False
        return any(each.f_code.co_name == "generate" and each.f_locals.get("self") is own for each in calling_frames())

    def call(*args: Any, **kwargs: Any) -> Any:
        return (compiled if not torch.compiler.is_compiling() and is_on() else earlier)(*args, **kwargs)

    inner._compiled_call_impl = call


def uncompiled(module: Any) -> tuple[Any, Any]:
    """The module without any `torch.compile` that was applied to it, and the options that the sfi backend got."""
    calls = [module.forward]
    while isinstance(module, private("torch._dynamo.eval_frame:OptimizedModule")):
        module = module._orig_mod
    forward = vars(module).get("forward")
    calls += [module._compiled_call_impl, forward]
    if module._compiled_call_impl is not None or hasattr(forward, "_torchdynamo_orig_callable"):
        module = stand_in(module, None)
        if forward is not None:
            vars(module)["forward"] = getattr(forward, "_torchdynamo_orig_callable", forward)
    return module, next((call.sfi_options for call in calls if hasattr(call, "sfi_options")), None)
