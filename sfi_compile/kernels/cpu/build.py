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

from sfi_compile.kernels.attention import LOWEST_LOGIT
from sfi_compile.kernels.common.step import BLOCK
from sfi_compile.kernels.sampled import constants, padded_size

_log = logging.getLogger(__name__)
_FLAGS = ("-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-shared", "-fPIC")
_X86_FLAGS = ("-mprefer-vector-width=512",) * (platform.machine() == "x86_64")  # or loops and `Floats` would differ
_ELEMENTS = {torch.float32: "FLOAT32", torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16"}


@functools.cache
def library_for(dtype: torch.dtype, group: int, head_size: int, value_size: int) -> ctypes.CDLL | None:
    """The kernels of one layer, or None if they cannot be built."""
    sizes = f"G={group}", f"D={head_size}", f"E={value_size}", f"SIZE={padded_size(head_size)}"
    macros = [f"-D{each}" for each in (_ELEMENTS[dtype], *sizes, *_constants())]
    source = Path(__file__).with_name("layer.c")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        target, compiler = os.path.join(folder, "kernels.so"), shlex.split(os.environ.get("CC", "cc"))
        command = [*compiler, *_FLAGS, *_X86_FLAGS, *macros, str(source), "-o", target, "-lm"]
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
    """The method's constants, under their own names."""
    named: dict[str, Any] = {"BLOCK": BLOCK, "LOWEST_LOGIT": LOWEST_LOGIT}
    bound = constants.draw_bound(constants.MOST_DRAWS)
    named |= {"DRAW_BOUND": bound, "LEVELLING_UNITS": constants.LEVELLING_RANGE // bound**2}
    named |= {name: value for name, value in vars(constants).items() if name.isupper()}
    pairs = ((name, value) for name, value in named.items() if isinstance(value, tuple))
    named |= {f"{name}_{place}": each for name, pair in pairs for place, each in enumerate(pair)}
    return [f"{name}=({value!r})" for name, value in named.items() if isinstance(value, int | float)]
