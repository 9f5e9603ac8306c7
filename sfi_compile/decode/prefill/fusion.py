"""Regional compilation for a long prefill: norms, MLPs and rotary embeddings are compiled, each once for all layers.

Their small operations would take a fifth of a dense prefill. Tracing the whole model would take far longer to compile.
"""

import functools
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from sfi_compile.backend.lowering import lower_region
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.probe.reader import Reader
from sfi_compile.torch_private.frames import compile_whole
from sfi_compile.torch_private.modes import outside
from sfi_compile.torch_private.modules import global_hooks, parts_of, replace_child, stand_in
from sfi_compile.torch_private.tensors import mark_dynamic
from sfi_compile.torch_private.tracing import tracing_errors

LEAST_TOKENS = 16384  # that a row must feed. Fewer would not repay the wait for compiling.
LEAST_WIDTH = 1024  # of a pass. A narrower one waits for the host, which a compiled call does not speed up.
_ROTARY_NAMES = ("rotary", "rope")
_untraceable: set[Any] = set()  # kinds of region, which then run as they are


class Fusion:
    """A stand-in for the model, for passes of one row."""

    def __init__(self, decoder: Decoder) -> None:
        spec, self.model = decoder.spec, decoder.runner
        self.widths = [0]  # of the running pass. A reference to this object would keep the weights in a cycle.
        self.last_token_only: int | None = None  # the last site, if no other token's result is read from there on
        # A hook may read any token's result, and tell modules apart by their identity.
        if any(global_hooks()) or any(parts_of(each)[3] or "forward" in vars(each) for each in self.model.modules()):
            return
        self._sites, self._forwards = {site.name for site in spec.sites}, dict[type, Any]()
        # These reach the cache, so they are no regions, however simple they look.
        paths = [each.split(".") for each in (*self._sites, *spec.mixers)]
        self._stateful = {".".join(parts[:count]) for parts in paths for count in range(len(parts) + 1)}
        self.model = self._stand_in(self.model, "")
        last = spec.stores[spec.sites[-1].store]
        self.last_token_only = None if spec.mixers or last.window or last.is_latent else len(spec.sites) - 1

    def _stand_in(self, module: Any, path: str) -> Any:
        if type(module).__module__.startswith("torch.") and next(module.children(), None) is None:
            return module
        if path not in self._stateful and _is_region(module):
            return _with_forward(module, self.fused(module.forward))
        clone, children = stand_in(module, None), parts_of(module)[0]
        for name, child in children.items():
            if child is not None and (own := self._stand_in(child, f"{path}.{name}".lstrip("."))) is not child:
                replace_child(clone, name, own)
        if path not in self._sites:
            return module if parts_of(clone)[0] is children else clone
        if (kind := type(module)) not in self._forwards:
            self._forwards[kind] = self._with_fused_rotary(kind.forward)
        return _with_forward(clone, MethodType(self._forwards[kind], clone))

    def fused(self, function: Any) -> Callable[..., Any]:
        kind = type(getattr(function, "__self__", function)), getattr(function, "__code__", None)
        widths = self.widths

        def run(*args: Any, **keywords: Any) -> Any:
            # Anything else may be the cache, whose reader a compiled call would hide.
            is_plain = all(isinstance(each, Tensor | int | float | None) for each in (*args, *keywords.values()))
            if is_plain and kind not in _untraceable:
                marked = [_with_dynamic_width(each, widths[0]) for each in args]
                try:
                    return outside(Reader, lambda: _compiled()(function, *marked, **keywords))
                except tracing_errors():
                    _untraceable.add(kind)
            return function(*args, **keywords)

        return run

    def _with_fused_rotary(self, forward: Any) -> Any:
        """A copy of an attention's forward and its decorators, whose globals hold a compiled rotary embedding."""
        if not isinstance(forward, FunctionType):
            return forward
        names = (name for name in forward.__code__.co_names if any(each in name for each in _ROTARY_NAMES))
        found = {name: forward.__globals__.get(name) for name in names}
        fused = {name: self.fused(each) for name, each in found.items() if isinstance(each, FunctionType | nn.Module)}
        cells = forward.__closure__ or ()
        if inner := getattr(forward, "__wrapped__", None):
            own = CellType(self._with_fused_rotary(inner))
            cells = tuple(own if each.cell_contents is inner else each for each in cells)
        copy = FunctionType(forward.__code__, forward.__globals__ | fused, None, forward.__defaults__, cells)
        copy.__kwdefaults__ = forward.__kwdefaults__
        return copy


def _is_region(module: nn.Module) -> bool:
    """Whether it is a norm that is spelled out, or a few linear layers with an activation."""
    children, weights = parts_of(module)[:2]
    if type(module).__module__.startswith("torch."):
        return False
    if not children:
        return bool(weights) and all(type(each) is nn.Parameter and each.dim() == 1 for each in weights.values())
    holders = [each for each in children.values() if each is not None and any(parts_of(each)[:2])]
    return (
        not weights
        and len(holders) > 1
        and all(type(each) is nn.Linear and type(each.weight) is nn.Parameter for each in holders)
    )


def _with_forward(module: nn.Module, forward: Callable[..., Any]) -> nn.Module:
    clone = stand_in(module, None)
    vars(clone)["forward"] = forward
    return clone


def _with_dynamic_width(value: Any, width: int) -> Any:
    if not isinstance(value, Tensor) or width not in value.shape:
        return value
    mark_dynamic(value := value.detach(), value.shape.index(width))
    return value


def _region(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    return function(*args, **keywords)


@functools.cache
def _compiled() -> Callable[..., Any]:
    """One frame serves all regions. So a new shape is not taken to vary, and a new owner hides each recompile."""
    return compile_whole(_region, lower_region, nn.Module, automatic_dynamic_shapes=False)
