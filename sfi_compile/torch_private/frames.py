"""How Dynamo compiles a frame for us: with more guards, without its limit, and with an eye on recompiles."""

import re
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from sfi_compile.checks import SFIWarning
from sfi_compile.garbage import without_collecting
from sfi_compile.torch_private.modules import global_hooks
from sfi_compile.torch_private.names import MissingName, private

_RECOMPILE_LIMIT = 1024  # a block that is compiled on its own takes several graphs for each layer
_RECOMPILES_BEFORE_WARNING = 4  # sizes settle after three
_NUMBER = re.compile(r"-?\d[\d.e+-]*")


@dataclass
class _Streak:
    """A frame's latest compiles that one guard caused."""

    guards: Callable[[], Any] = lambda: None  # of the newest
    failed: str = ""  # without its numbers
    count: int = 0


_streaks = WeakIdKeyDictionary()  # owner → code → streak


class FrameCompiler:
    """Wraps Dynamo's frame callback. `owner` tells whose frame it is, since a model's blocks share their code."""

    def __init__(
        self,
        callback: Callable[..., Any],
        owner: Callable[[], Any],
        check_arguments: Callable[[Any], None] | None = None,
        **settings: Any,
    ) -> None:
        self._torchdynamo_orig_backend, self._owner, self._check_arguments = callback, owner, check_arguments
        # At its limit Dynamo would run the frame eagerly, and so dense. And it would miss a hook that is added later.
        self._settings = {"fail_on_recompile_limit_hit": True, "skip_nnmodule_hook_guards": False, **settings}
        for name in (*self._settings, "recompile_limit", "accumulated_recompile_limit"):
            private(f"torch._dynamo.config:{name}")

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if self._check_arguments is not None:
            self._check_arguments(frame.f_locals)
        config = private("torch._dynamo.config")
        limit = max(config.recompile_limit, config.accumulated_recompile_limit, _RECOMPILE_LIMIT)
        limits = {"recompile_limit": limit, "accumulated_recompile_limit": limit}
        lock = private("torch._dynamo.convert_frame:compile_lock")
        # Tracing makes many objects that stay alive, which Python would search again and again.
        with lock, config.patch(self._settings | limits), without_collecting():
            owner = self._owner()
            by_code: dict[CodeType, _Streak] = _streaks.setdefault(self if owner is None else owner, {})
            if frame.f_code in by_code:
                _note_recompile(by_code[frame.f_code], frame)
            result = self._torchdynamo_orig_backend(frame, *args, **kwargs)
            if guards := getattr(getattr(result, "guarded_code", None), "guard_manager", None):
                _guard_global_hooks(guards)
                by_code.setdefault(frame.f_code, _Streak()).guards = weakref.ref(guards)
            return result

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_torchdynamo_orig_backend"), name)


def _guard_global_hooks(guards: Any) -> None:
    """Guards the hooks that apply to all modules, which Dynamo never does."""
    before, after = global_hooks()
    traced = [*before, *after]
    guards.root.add_lambda_guard(lambda _: [*before, *after] == traced, ["the global hooks are unchanged"], None)


def _note_recompile(streak: _Streak, frame: Any) -> None:
    guard = _failed_guard(streak.guards(), frame)
    kind = _NUMBER.sub("", guard)
    streak.failed, streak.count = kind, streak.count + 1 if kind == streak.failed else 1
    if guard and streak.count == _RECOMPILES_BEFORE_WARNING:
        warnings.warn(
            f"torch.compile keeps compiling {frame.f_code.co_name} again, which is far slower than dense decoding. "
            f"Each time this guard fails: {guard}. Keep what changes from step to step in a tensor.",
            SFIWarning,
            stacklevel=1,
        )


def _failed_guard(guards: Any, frame: Any) -> str:
    """The guard that fails. It is empty if the graph is gone, or was only compiled with other options."""
    try:
        if guards is None or guards.check(frame.f_locals):
            return ""
        reason = private("torch._dynamo.guards:get_guard_fail_reason_helper")(guards, frame.f_locals, None, None)
    except (MissingName, AttributeError, TypeError):
        return "one that TORCH_LOGS=recompiles names"
    return reason.partition("\n")[0].removeprefix("None: ").partition("  #")[0].strip()


def compile_whole(
    function: Callable[..., Any], backend: Callable[..., Any], owner: Callable[[], Any], **settings: Any
) -> Any:
    """`torch.compile` with `fullgraph=True` and those of Dynamo's `settings`, for a function that many models share."""
    context = private("torch._dynamo:optimize")(backend, nopython=True)
    context.callback = FrameCompiler(context.callback, owner, **settings)
    return context(function)
