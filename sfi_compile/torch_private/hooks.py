"""Our two hooks in `torch.compile`. They run for every backend, so nothing that they miss may reach another's."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from sfi_compile.checks import SFIWarning, first_line
from sfi_compile.torch_private.frames import FrameCompiler
from sfi_compile.torch_private.modules import compile_along, module_calls
from sfi_compile.torch_private.names import MissingName, private

_missing: list[MissingName] = []


def check_hooks() -> None:
    """Raises if the hooks are missing. Without them, the backend could be silently wrong or silently dense."""
    if _missing:
        raise _missing[0]


def check_frame_compiler() -> None:
    """Checks, while Dynamo compiles for the backend, that it does so through our hook."""
    check_hooks()
    if private("torch._dynamo.config").skip_nnmodule_hook_guards:
        problem = "The sfi backend was reached without its hook in torch.compile"
        warnings.warn(f"{problem}, so it will miss a module's later hooks.", SFIWarning, stacklevel=1)


def _turn_off(error: Exception) -> None:
    if not _missing:
        _missing.append(error if isinstance(error, MissingName) else MissingName(first_line(error)))
        warnings.warn(f"{_missing[0]} The sfi backend is off; others are not affected.", SFIWarning, stacklevel=1)


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    """Registers the backend, whether this import came from the user or from Dynamo loading the entry point."""
    try:
        # In the second case Dynamo already lists the name, and registers it itself; twice would assert.
        listed, loaded = (private(f"torch._dynamo.backends.registry:{each}") for each in ("_BACKENDS", "_COMPILER_FNS"))
        if listed.get(name) is None and name not in loaded:
            private("torch._dynamo:register_backend")(backend, name=name)
    except MissingName as error:
        _turn_off(error)


def hook_torch_compile(
    backend: Callable[..., Any],
    settle_options: Callable[..., Any],
    make_methods: Callable[..., dict[str, Callable[..., Any]]],
    generating_part: Callable[[torch.nn.Module], torch.nn.Module | None],
    check_arguments: Callable[[Mapping[str, Any]], None],
) -> None:
    """Closes the gaps through which something compiled with `backend` would run dense. Others see no change.

    `settle_options` gets the backend's keywords as soon as `torch.compile` is called, and returns the options to keep.
    `make_methods` gets a module, its compiled call, and a function that gives any other module's. It returns the
    methods that the compiled module must not forward to the uncompiled one.
    `generating_part` gives the module to which a wrapper leaves generating, past any compiled call of its own.
    `check_arguments` gets a frame's before it is compiled, and so costs a step nothing.
    """
    try:
        context_type = private("torch._dynamo.eval_frame:_TorchDynamoContext")
        module_type = private("torch._dynamo.eval_frame:OptimizedModule")
        initialize_module = private("torch._dynamo.eval_frame:OptimizedModule._initialize")
        innermost_backend = private("torch._dynamo.eval_frame:innermost_backend")
    except MissingName as error:
        return _turn_off(error)
    apply_context = context_type.__call__

    def backend_keywords(context: Callable[[], Any]) -> dict[str, Any] | None:
        try:
            wrapper = innermost_backend(context().callback)
            return wrapper.kwargs if getattr(wrapper, "compiler_fn", None) is backend else None
        except (AttributeError, TypeError) as error:
            _turn_off(error)
            return None

    @functools.wraps(apply_context)
    def apply(context: Any, *args: Any, **kwargs: Any) -> Any:
        if (keywords := backend_keywords(lambda: context)) is None:
            return apply_context(context, *args, **kwargs)
        check_hooks()
        keywords["options"] = settle_options(**keywords)
        if not isinstance(context.callback, FrameCompiler):
            # Or a position that a module counts in a Python int would take a graph for each token.
            context.callback = FrameCompiler(
                context.callback, _running_module, check_arguments, allow_unspec_int_on_nn_module=True
            )
        compiled = apply_context(context, *args, **kwargs)
        # An enclosing torch.compile, such as the one transformers adds for a static cache, would inline the
        # function and compile it with its own backend. This makes it call the function instead.
        if "_torchdynamo_inline" in vars(compiled) and not isinstance(compiled, type):
            del compiled._torchdynamo_inline
            compiled._torchdynamo_disable = True
            compiled._torchdynamo_disable_msg = "it is compiled with the sfi backend"
            compiled.sfi_options = keywords["options"]
            owner = getattr(args[0], "__self__", None) if args else None
            is_in_place = isinstance(owner, torch.nn.Module) and args[0].__name__ in ("forward", "_call_impl")
            if is_in_place and owner is not None and (inner := generating_part(owner)) is not None:
                compile_along(inner, owner, compiled, context)
        return compiled

    @functools.wraps(initialize_module)
    def initialize(compiled: Any, *args: Any, **kwargs: Any) -> None:
        initialize_module(compiled, *args, **kwargs)
        if backend_keywords(lambda: compiled.dynamo_ctx) is not None:
            context = compiled.dynamo_ctx
            vars(compiled).update(make_methods(compiled._orig_mod, compiled.forward, lambda one: context(one).forward))

    context_type.__call__, module_type._initialize = apply, initialize


def _running_module() -> torch.nn.Module | None:
    return next((module for module, *_ in module_calls()), None)
