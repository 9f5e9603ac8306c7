"""The interpreter misses compile errors, so the kernels are also compiled for real targets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

TESTS = Path(__file__).parent
SMALLEST_SHARED_MEMORY = 99 * 1024  # of sm_86 and sm_89
KERNELS = {
    *("_open_step", "_close_step", "_check_drift", "_attend", "_merge"),
    *("_lookahead_mass", "_lookahead_spread", "_paper_normalisers", "_paper_terms", "_paper_fuse", "_paper_compete"),
    *("_sum_squares", "_note_misses", "_bound", "_shortlist", "_choose", "_keep", "_pack"),
}


@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_kernel_compiles(capability):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": str(TESTS.parent)}
    command = [sys.executable, TESTS / "compile_kernels.py", capability]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    compiled = [line.split() for line in result.stdout.splitlines()]
    assert {name for name, _ in compiled} == KERNELS | ({"_project"} if capability == "90" else set())
    assert max(int(shared) for name, shared in compiled if name != "_project") <= SMALLEST_SHARED_MEMORY
