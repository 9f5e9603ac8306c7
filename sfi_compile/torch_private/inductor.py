"""Inductor's modes, and its entry for a graph."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from sfi_compile.torch_private.names import private


def inductor_modes() -> dict[str, dict[str, Any]]:
    """The options that each mode stands for."""
    return private("torch._inductor:list_mode_options")()


def compile_with_inductor(
    graph_module: fx.GraphModule, example_inputs: Sequence[Any], options: dict[str, Any], ops_version: str
) -> Callable[..., Any]:
    # This setting is part of the cache key, so a change to our ops cannot meet code compiled for the old ones.
    versions = {**private("torch._inductor.config").unsafe_marked_cacheable_functions, "sfi_compile": ops_version}
    patches = {**options, "unsafe_marked_cacheable_functions": versions}
    return private("torch._inductor.compile_fx:compile_fx")(graph_module, example_inputs, config_patches=patches)
