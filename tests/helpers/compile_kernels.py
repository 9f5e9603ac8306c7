"""Compiles every kernel for a GPU that is not there: `python compile_kernels.py 90`, or `gfx942` for AMD's.

It goes through the real launch code, so it compiles what a GPU would. It needs a process of its own, because Triton
cannot both interpret and compile. Prints each kernel's name, and a program's shared memory and registers,
with an empty line after each case.
"""

import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

import sfi_compile.kernels
from sfi_compile import Config
from sfi_compile.adapter.cache_state import CacheState
from sfi_compile.kernels import load_kernels
from sfi_compile.kernels.attention import Attention, Segments, multi_query
from sfi_compile.kernels.common import overlap, ptx
from sfi_compile.kernels.common.step import Batch, Shape
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.drafts import Memory
from sfi_compile.kernels.low_bit import code_parts, coded_view
from sfi_compile.kernels.prefill import Chunks
from sfi_compile.kernels.sampled import empty_sketch
from sfi_compile.kernels.token_sampling import Cuts
from sfi_compile.runtime import boundaries
from sfi_compile.runtime.state import needs_sketch, new_state

PAPER, DENSE = {"preset": "paper"}, {"preset": "dense"}
SMALL = {"selected": 512}  # so that a scan pays
# dtype, query heads per KV head, head size, mask dtype, options, and whether every variant of the logits is on
CASES = [
    (torch.bfloat16, 2, 128, torch.bool, PAPER),
    (torch.float16, 7, 80, torch.float16, PAPER | {"layout": "indexed", "trigger": "sentence_start"}),
    (torch.bfloat16, 2, 512, torch.float32, PAPER | {"trigger": "interval"}, True),
    (torch.float32, 1, 256, None, SMALL),
    (torch.bfloat16, 2, 512, torch.float32, SMALL, True),
]
# dtype, query heads per KV head, head size, tokens a row, options, and a paged cache's dtype and page
OWN_CASES = [
    (torch.bfloat16, 2, 128, 1, PAPER),
    (torch.bfloat16, 4, 128, 1, SMALL),
    (torch.bfloat16, 4, 128, 1, SMALL, torch.bfloat16, 128),
    (torch.bfloat16, 4, 128, 1, DENSE, torch.float8_e5m2),
    (torch.bfloat16, 4, 128, 16, DENSE),
    (torch.float32, 1, 256, 2, DENSE),
    (torch.bfloat16, 4, 128, 5, SMALL, torch.bfloat16, 128),
    (torch.bfloat16, 8, 64, 16, SMALL),
]


class AbsentDriver:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32) if sys.argv[1].isdigit() else GPUTarget("hip", sys.argv[1], 64)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(kernel, *args, grid, warmup, launch=triton.JITFunction.run, **kwargs):
    compiled = launch(kernel, *args, grid=grid, warmup=True, **kwargs)
    assert compiled.kernel
    print(compiled.name, compiled.metadata.shared, registers_of(compiled) if "cubin" in compiled.asm else 0)


def registers_of(compiled):
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    # A thread's are handed out in eights.
    return triton.cdiv(int(re.search(r"REG:(\d+)", usage)[1]), 8) * 8 * 32 * compiled.metadata.num_warps


def run_step(dtype, group, head_size, mask_dtype, options, is_varied=False):
    device = torch.device("cpu")
    table = None if options.get("trigger") == "interval" else boundaries.table_from_ids((1,), device)
    state = CacheState(Config(**options), 2, table, torch.zeros(6, dtype=torch.int64))
    state.kernels = load_kernels("triton")
    query, keys = (torch.zeros(2, *size, head_size, dtype=dtype) for size in ((2 * group, 1), (2, 4096)))
    mask = mask_dtype and torch.zeros(2, 2 * group if is_varied else 1, 1, 4096, dtype=mask_dtype)
    values, cap, sinks = (keys[..., :192], 50.0, query[..., :1]) if is_varied else (keys, None, None)
    bias = None if mask_dtype == torch.bool else mask
    state.trigger(query, mask, torch.zeros(2, 1, dtype=torch.int64), keys, values.shape[3])
    state.buffers.state.step.selects.fill_(1)  # as no kernel runs; on a CPU the Selector is otherwise skipped
    state.attend(0, query, keys, values, None, bias, cap, sinks, torch.zeros(32, 64, dtype=dtype))
    state.join([keys], [values])


def run_own_step(dtype, group, head_size, width, options, stored=None, page=16):
    """As the decode loop does, or with `stored` as a server does, on a paged and scaled cache of that dtype."""
    query, new = (torch.zeros(2, heads, width, head_size, dtype=dtype) for heads in (2 * group, 2))
    keys, ones = torch.zeros(2, 2, 4096, head_size, dtype=stored or dtype), torch.ones(2, dtype=torch.int32)
    view = KVView(keys, keys, addresses=ones.long())
    if stored is not None:
        pages = keys.view(-1, 2, page, head_size)
        view = KVView(
            pages, pages, torch.zeros(2, 256, dtype=torch.int32), None if stored == dtype else torch.ones(2, 2)
        )
    form = dtype, ones.device, stored, None, stored is not None, width
    shape = Shape(2, 2, 2, group, head_size, head_size, 4096, 8192, *form)
    state = new_state(Config(**options), shape, torch.zeros(6, dtype=torch.int64), None, load_kernels("triton"))
    if needs_sketch(state.config, 4096):
        view = replace(view, sketch=empty_sketch(view.keys, view.keys.shape[2]))
        state.kernels.sketch_blocks(view, [range(2), range(3)])
    batch = Batch(ones, ones, queries=ones if width > 1 else None, oldest=ones if width == 2 else None)
    state.open(batch._replace(ancestors=ones.long() if width > 1 and stored is None else None))
    state.step.selects.fill_(1)
    state.attend(0, Attention(query, view, 0.1, KVView(new, new), cap=5.0 if width == 2 else None, upcoming=new[0, 0]))
    state.close()


def run_prefill(dtype, group, head_size, stored=None, is_varied=False):
    """With `stored`, on a paged and scaled cache of that dtype."""
    query = torch.zeros(1, 2048, 2 * group, head_size, dtype=dtype).transpose(1, 2)
    keys = torch.zeros(1, 2, 4096, head_size, dtype=stored or dtype)
    pages = keys.view(-1, 2, 16, head_size), torch.zeros(1, 256, dtype=torch.int32), torch.ones(2, 2)
    view = KVView(pages[0], *pages) if stored else KVView(keys, keys)
    attention = Attention(query, view, 0.1, **{"cap": 5.0, "sink_logits": query[:, :, 0, 0]} if is_varied else {})
    kernels, chunks = load_kernels("triton"), Chunks(0, 2048, 2048, 3, 0)
    shares = kernels.probe(attention, chunks, 4)
    sample = kernels.draw_keys(shares, view, chunks, 4, 1e-4, torch.zeros((), dtype=torch.int64))
    kernels.attend_chunks(attention, chunks, sample)


def run_low_bit(dtype, group, head_size, key_bits, is_served):
    """A prefill, then a sampled step, a dense one, and a verification of each kind."""
    kernels, ones = load_kernels("triton"), torch.ones(2, dtype=torch.int32)
    layout = (64, 2, 128) if is_served else (2, 2, 4096)
    parts = [torch.zeros(*layout, size, dtype=each) for size, each in code_parts(head_size, head_size, key_bits, dtype)]
    edges = torch.zeros(2, 2, 20, head_size, dtype=dtype)
    view = coded_view(parts, (edges, edges), torch.ones(2, head_size), key_bits)
    view = replace(view, pages=torch.zeros(2, 32, dtype=torch.int32)) if is_served else view
    new, batch = KVView(edges, edges), Batch(ones, ones, queries=ones)
    kernels.encode(view, new, batch, 20)
    kernels.widen(view, new, new, batch, 20)
    kernels.restore_edges(view, batch, has_sink=not is_served)
    shape = Shape(2, 2, 2, group, head_size, head_size, 4096, 8192, dtype, ones.device, None, key_bits, is_served, 5)
    for options, width in ((SMALL, 1), (DENSE, 1), (DENSE, 5), (SMALL, 5))[: 2 + 2 * is_served]:
        state = new_state(Config(**options), shape, torch.zeros(6, dtype=torch.int64), None, kernels)
        state.open(Batch(ones, ones, queries=ones if width > 1 else None))
        query = torch.zeros(2, 2 * group, width, head_size, dtype=dtype)
        terms = {} if is_served else {"cap": 5.0, "sink_logits": query[:, :, 0, 0]}
        state.attend(0, Attention(query, view, 0.1, new, **terms))


def run_shared_prefix_and_paths():
    kernels, pages = load_kernels("triton"), torch.zeros(64, 2, 128, 128, dtype=torch.bfloat16)
    view = KVView(pages, pages, torch.zeros(16, 32, dtype=torch.int32), addresses=torch.zeros(2, dtype=torch.int64))
    for rows in (16, 32):
        lengths = torch.ones(rows + 1, dtype=torch.int32)
        segments = Segments(lengths.new_ones(rows + 1, rows), *[lengths] * 4)
        kernels.attend_shared(Attention(pages.new_zeros(rows, 8, 1, 128), view, 0.1, upcoming=pages[0, 0]), segments)
    kernels.keep_paths([view], view.addresses, lengths, torch.zeros(33, 8, dtype=torch.int64))


def run_drafts():
    kernels, memory = load_kernels("triton"), Memory.allocate(2, 4096, torch.device("cpu"))
    for width in (1, 16, 64):
        ones = torch.ones(2, dtype=torch.int64)
        trees = kernels.grow(memory, kernels.look_up(memory.text, ones), ones.int(), ones, ones, width, width > 1)
        kernels.recycle(memory, trees, torch.zeros(2, width, 1000, dtype=torch.bfloat16), 999)


def run_latent_step():
    ones, keys = torch.ones(2, dtype=torch.int32), torch.zeros(2, 1, 4096, 576, dtype=torch.bfloat16)
    attention = Attention(keys.new_zeros(2, 16, 1, 576), KVView(keys, keys[..., :512], addresses=ones.long()), 0.1)
    load_kernels("triton").attend_latent(attention, Batch(ones, ones))


def run_projections():
    hidden, weight, bias = (torch.zeros(size, dtype=torch.bfloat16) for size in ((4, 1, 512), (256, 512), 256))
    for count, biased, gated in ((1, False, False), (3, True, False), (2, True, True)):
        load_kernels("triton").project(hidden, [weight] * count, [bias] * count * biased, gated, upcoming=weight)
    norm = {"squares": torch.zeros(4, 1, 32), "residual": hidden[..., :256], "norm_weight": bias}
    load_kernels("triton").project(hidden, [weight], [], False, **norm)
    load_kernels("triton").project(hidden.expand(4, 16, 512), [weight], [], False)
    for dtype, count in ((torch.int8, 1), (torch.float8_e4m3fn, 2)):
        codes, scales = [weight.to(dtype)] * count, [torch.ones(256, 1)] * count
        load_kernels("triton").project(hidden, codes, [], count == 2, upcoming=codes[0], scales=scales)


def run_experts():
    sizes = (2, 2048), (1, 1536, 2048), (1, 2048, 768), (2, 128)
    hidden, gate_up, down, logits = (torch.zeros(size, dtype=torch.bfloat16) for size in sizes)
    weights, experts = (gate_up, down.expand(128, -1, -1)), load_kernels("triton").experts
    experts(hidden, *weights, logits, None, 8, True, logits.float(), 1e-6, hidden, hidden[0], gate_up[0])
    experts(hidden, *weights, logits[:, :2].float(), logits[:, :2].long(), 2)


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentDriver())
    triton.JITFunction.run = compile_only
    is_hopper = sys.argv[1] == "90"
    torch.version.hip = None if sys.argv[1].isdigit() else "7.0"
    multi_query.resident_programs = lambda device, each: 132 * each
    overlap.can_overlap = sfi_compile.kernels.is_hopper = lambda device: is_hopper
    ptx.has_ptx = ptx.has_bfloat16_ptx = lambda device: not torch.version.hip
    # The first of each is there for Hopper's register limits.
    for case in OWN_CASES[not is_hopper :]:
        run_own_step(*case)
        print()
    for case in CASES[not is_hopper :]:
        run_step(*case)
        print()
    run_prefill(torch.bfloat16, 4, 128)
    run_prefill(torch.float16, 7, 512, torch.float8_e5m2, is_varied=True)
    run_low_bit(torch.bfloat16, 4, 128, 6, is_served=True)
    run_low_bit(torch.float16, 7, 256, 8, is_served=False)
    run_latent_step()
    run_drafts()
    run_shared_prefix_and_paths()
    load_kernels("triton").checksums([torch.zeros(9)])
    load_kernels("triton").waits(*[torch.zeros(2, 1, 128, dtype=torch.int64)] * 3)
    ids, numbers = torch.zeros(2, 1, 1, dtype=torch.int64), torch.zeros(2, 1, 1)
    logits = torch.zeros(2, 1, 151936, dtype=torch.bfloat16)
    load_kernels("triton").sample(logits, Cuts(ids, *[numbers] * 3), 128, ids[:, 0, 0], ids[:, 0])
    if is_hopper:
        run_projections()
        run_experts()
