"""Those of transformers' loops that have no step for SFI. A graph cannot tell their calls from prefill."""

import warnings

from sfi_compile.checks import SFIWarning
from sfi_compile.runtime import counters
from sfi_compile.runtime.notices import Notices
from sfi_compile.torch_private.modules import calling_frames

ASSISTED = "Assisted decoding feeds several tokens a step"
CONTINUOUS = "Continuous batching packs all requests into one row of a paged cache"
UNCACHED = "With use_cache=False, generate() makes no one-token call"


def dense_loop() -> str | None:
    """Why the loop that this thread is in runs dense, if it is one of those."""
    for frame in calling_frames():
        module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if module.startswith("transformers.generation.continuous_batching"):
            return CONTINUOUS
        if module != "transformers.generation.utils":
            continue
        if function == "_assisted_decoding":
            return ASSISTED
        if function == "_prefill":
            return None
        if function in ("_sample", "_beam_search"):
            return UNCACHED if frame.f_locals.get("model_kwargs", {}).get("use_cache") is False else None
    return None


def tell_of_dense_loop(reason: str, is_strict: bool, notices: Notices | None = None) -> None:
    """Warns or raises that the loop runs dense. With `notices`, it warns once for their model."""
    counters.count_dense_step((("model", reason),))
    message = f"{reason}, so SFI runs dense."
    if is_strict:
        raise RuntimeError(message)
    if notices is None:
        warnings.warn(message, SFIWarning, stacklevel=3)
    else:
        notices.warn(message)
