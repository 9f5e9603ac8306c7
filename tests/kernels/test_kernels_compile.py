"""The interpreter misses compile errors, so the kernels are also compiled for real targets."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

HELPERS = Path(__file__).parents[1] / "helpers"
SMALLEST_SHARED_MEMORY = 99 * 1024  # of sm_86 and sm_89
HOPPER_SHARED_MEMORY = 227 * 1024
AMD_SHARED_MEMORY = 64 * 1024
REGISTERS_PER_SM = 65536
KERNELS = {
    *("_read_mask", "_save_probes", "_store_kv", "_count_step", "_attend", "_attend_multi_query", "_attend_latent"),
    *("_merge", "_open_slow_fast", "_paper_normalisers", "_paper_terms", "_paper_fuse", "_paper_compete", "_bound"),
    *("_shortlist", "_choose", "_pack", "_open_sampled", "_fill_queue", "_sketch_spans", "_make_scan_query", "_scan"),
    *("_attend_sampled", "_waits", "_find_maxima", "_list_best", "_draw_token", "_checksums"),
    *("_choose_probes", "_weigh_keys", "_check_gains", "_draw_keys", "_attend_chunks"),
    *("_encode", "_widen", "_restore_edges", "_attend_coded", "_merge_with_edges", "_attend_shared", "_keep_paths"),
    *("_look_up", "_grow", "_find_likely", "_remember"),
}
HOPPER_KERNELS = {"_project", "_widen_by_experts", "_narrow_by_experts"}


@functools.cache
def compile_for(capability):
    """For each case, its launches as (name, shared memory, registers)."""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": str(HELPERS.parents[1])}
    command = [sys.executable, HELPERS / "compile_kernels.py", capability]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    cases = [map(str.split, case.splitlines()) for case in result.stdout.split("\n\n")]
    return [[(name, int(shared), int(registers)) for name, shared, registers in case] for case in cases]


@pytest.mark.parametrize(
    "capability", ["90", *(pytest.param(each, marks=pytest.mark.by_hand) for each in ("80", "gfx942"))]
)
def test_every_kernel_compiles(capability):
    compiled = [launch for case in compile_for(capability) for launch in case]
    assert {name for name, *_ in compiled} == KERNELS | (HOPPER_KERNELS if capability == "90" else set())
    larger = (*HOPPER_KERNELS, "_attend_multi_query", "_attend_shared") if capability == "90" else ()
    smallest = AMD_SHARED_MEMORY if capability == "gfx942" else SMALLEST_SHARED_MEMORY
    for name, shared, _ in compiled:
        assert shared <= (HOPPER_SHARED_MEMORY if name in larger else smallest), name


@pytest.mark.parametrize("case", [0, 8], ids=["own loop", "backend"])
def test_top_k_fits_beside_attention_of_small_groups_on_hopper(case):
    from sfi_compile.kernels.attention.decode import PROGRAMS_PER_SM

    names, _, registers = zip(*compile_for("90")[case], strict=True)
    selector = registers[names.index("_bound") : names.index("_choose") + 1]
    assert PROGRAMS_PER_SM * registers[names.index("_attend")] + max(selector) <= REGISTERS_PER_SM
