"""Runs Triton's kernels on a CPU."""

import contextlib
import dataclasses
import os


def use_the_interpreter():
    """Triton's, less two chores that take half of its time and change no result, and with one fault mended."""
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
    with contextlib.suppress(ImportError, AttributeError):
        import numpy as np
        import triton.language as tl
        from triton.runtime import interpreter

        # It computes overflow checks that it then ignores.
        builder, patch, scope = interpreter.interpreter_builder, interpreter._patch_lang, interpreter._LangPatchScope
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
        # And it patches the language again at each call within a kernel.
        interpreter._patch_lang = lambda fn: (
            patch(fn) if any(map(tl.core.is_builtin, (tl.load, tl.core.load))) else scope()
        )

        # A comparison keeps its operands' type there, so a scalar one spreads to numbers, which 3.9 takes for no mask.
        def splat(kind, scalar, splat=builder.create_splat):
            is_flag = scalar.data.dtype == np.bool_
            return splat(kind, interpreter.TensorHandle(scalar.data, tl.int1) if is_flag else scalar)

        builder.create_splat = splat
