"""Compiles the C for one shape of head and for this processor, once a process."""

import ctypes
import functools
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch

from sfi_compile.kernels import draw, guard, scan, sketch
from sfi_compile.kernels.attention import LOWEST_LOGIT
from sfi_compile.kernels.step import BLOCK

_log = logging.getLogger(__name__)
_FLAGS = ("-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-shared", "-fPIC")
_X86_FLAGS = ("-mprefer-vector-width=512",) * (platform.machine() == "x86_64")  # or loops and `Floats` would differ
_ELEMENTS = {torch.float32: "FLOAT32", torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16"}


def library_for(dtype: torch.dtype, group: int, head_size: int, value_size: int, bits: int) -> ctypes.CDLL | None:
    """For the kernels of one layer. None if it cannot be built."""
    sizes = f"G={group} D={head_size} E={value_size} SIZE={sketch.padded_size(head_size)} BITS={bits or 2}"
    return _built("layer.c", f"{_ELEMENTS[dtype]} {sizes}")


def selector_library() -> ctypes.CDLL | None:
    return _built("selector.c", "")


@functools.cache
def _built(source: str, definitions: str) -> ctypes.CDLL | None:
    macros = [f"-D{each}" for each in (*definitions.split(), *_constants())]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        target, compiler = os.path.join(folder, "kernels.so"), shlex.split(os.environ.get("CC", "cc"))
        command = [*compiler, *_FLAGS, *_X86_FLAGS, *macros, str(Path(__file__).with_name(source)), "-o", target, "-lm"]
        try:
            subprocess.run(command, check=True, capture_output=True)
            return ctypes.CDLL(target)
        except (OSError, subprocess.CalledProcessError):
            _log.warning(
                "SFI could not build its CPU kernels with %s, so it will be slower than dense attention. "
                "Set CC to GCC 12 or later, or another compiler with OpenMP and _Float16.",
                " ".join(compiler),
            )
            return None


def _constants() -> list[str]:
    """The method's, under their own names."""
    named: dict[str, Any] = {"BLOCK": BLOCK, "LOWEST_LOGIT": LOWEST_LOGIT}
    for module in (draw, guard, scan, sketch):
        named |= {name: value for name, value in vars(module).items() if name.isupper()}
    pairs = ((name, value) for name, value in named.items() if isinstance(value, tuple))
    named |= {f"{name}_{place}": each for name, pair in pairs for place, each in enumerate(pair)}
    return [f"{name}=({value!r})" for name, value in named.items() if isinstance(value, int | float)]
