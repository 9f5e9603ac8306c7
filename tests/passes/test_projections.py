"""The projection kernel against its reference, and the pass that calls it."""

import pytest
import torch
import torch.nn.functional as F
from decoding import FAMILIES, decode, new_cache, random_tokens, tiny_model
from kernel_rig import DEVICE, DTYPES, random

import sfi_compile
from sfi_compile.kernels import is_hopper, load_kernels
from sfi_compile.passes.projections import fuse_projections
from sfi_compile.runtime import ops
from sfi_compile.runtime.draft_weights import DraftWeights
from sfi_compile.torch_private.graphs import copy_graph_module

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda" and not is_hopper(DEVICE), reason="needs Hopper")


def launches_of(gm):
    """Each launch's number of weights, with a g if it is gated, a + if it starts a norm, and an n if it ends one."""
    return [
        f"{'n' * ('squares' in node.kwargs)}{len(node.args[1])}{'g' * node.args[3]}{'+' * ('residual' in node.kwargs)}"
        for node in gm.graph.find_nodes(op="call_function", target=ops.project)
    ]


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("rows", "size", "widths", "gated"),
    [
        (1, 1040, [48], False),
        (3, 144, [80, 16, 208], False),
        (16, 80, [112, 112], True),
        (5, 528, [16] * 4, False),
        (24, 272, [48], False),
        (70, 48, [64, 64], True),
    ],
)
def test_the_kernel_matches_its_reference(rows, size, widths, gated, biased, dtype):
    pytest.importorskip("triton")
    hidden = random(rows, 1, 2 * size, dtype=dtype)[..., ::2]
    weights = [random(width, size, dtype=dtype) * size**-0.5 for width in widths]
    biases = [random(width, dtype=dtype) for width in widths] if biased else []
    outputs = load_kernels("triton").project(hidden, weights, biases, gated, upcoming=weights[0])
    wide = ([tensor.double() for tensor in tensors] for tensors in (weights, biases))
    exact = load_kernels("reference").project(hidden.double(), *wide, gated)
    torch.testing.assert_close([each.double() for each in outputs], exact, rtol=torch.finfo(dtype).eps, atol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("flavour", ["reference", "triton"])
@pytest.mark.parametrize(("rows", "size", "width"), [(3, 48, 144), (3, 160, 80), (70, 160, 80)])
def test_a_norm_split_over_two_launches_is_an_rms_norm(rows, size, width, flavour, dtype):
    pytest.importorskip("triton")
    shapes = ((rows, 1, size), (rows, 1, width), (width,), (width, size), (32, width), (32, width), (32,))
    hidden, residual, gain, first, gate, up, bias = tensors = [random(*shape, dtype=dtype) / 2 for shape in shapes]
    project = load_kernels(flavour).project
    total, weighted, squares = project(hidden, [first], [], False, residual=residual, norm_weight=gain)
    (output,) = project(weighted, [gate, up], [bias, bias], True, squares, 0.7)

    hidden, residual, gain, first, gate, up, bias = (tensor.double() for tensor in tensors)
    exact_total = residual + F.linear(hidden, first)
    normed = F.rms_norm(exact_total, [width], gain, 0.7)
    for ours, exact in (
        (total, exact_total),
        (output, F.silu(F.linear(normed, gate, bias)) * F.linear(normed, up, bias)),
    ):
        assert (ours - exact).norm() / exact.norm() < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("stored", [torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(
    ("rows", "size", "widths", "gated"), [(3, 1040, [48], False), (16, 80, [112, 112], True), (40, 48, [64, 16], False)]
)
def test_the_kernel_matches_its_reference_on_8_bit_weights(rows, size, widths, gated, stored, dtype):
    pytest.importorskip("triton")
    hidden, biases = random(rows, 1, size, dtype=dtype), [random(width, dtype=dtype) for width in widths]
    # Every code but FP8's two NaNs.
    codes = [torch.randint(-128, 127, (width, size), dtype=torch.int8, device=DEVICE) for width in widths]
    codes = [each.masked_fill(each == -1, 0).view(stored) for each in codes]
    scales = [random(width, 1) * size**-0.5 / 100 for width in widths]
    outputs = load_kernels("triton").project(hidden, codes, biases, gated, upcoming=codes[0], scales=scales)
    exact = load_kernels("reference").project(
        hidden.double(), codes, [each.double() for each in biases], gated, scales=scales
    )
    torch.testing.assert_close([each.double() for each in outputs], exact, rtol=torch.finfo(dtype).eps, atol=1e-4)


def gated(x, a, b, bias):
    return F.silu(F.linear(x, a)) * F.linear(x, b)


def gate_read_twice(x, a, b, bias):
    gate = F.linear(x, a)
    return F.silu(gate) * F.linear(x, b) + gate


def input_changed_between(x, a, b, bias):
    first = F.linear(x, a)
    x.mul_(2)
    return first + F.linear(x, b)


def weight_changed_between(x, a, b, bias):
    first = F.linear(x, a)
    b.mul_(2)
    return first + F.linear(x, b)


def under_autocast(x, a, b, bias):
    with torch.autocast(DEVICE.type, torch.bfloat16):
        return F.linear(x, a)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (gated, ["2g"]),
        (lambda x, a, b, bias: F.linear(x, b, bias) * F.silu(F.linear(x, a, bias)), ["2g"]),
        (lambda x, a, b, bias: F.linear(gated(x, a, b, bias), a), ["2g", "1"]),
        (lambda x, a, b, bias: F.gelu(F.linear(x, a)) * F.linear(x, b), ["2"]),
        (lambda x, a, b, bias: F.linear(x, a, bias) + F.linear(x, b), ["1", "1"]),
        (gate_read_twice, ["2"]),
        (input_changed_between, []),
        (weight_changed_between, ["1"]),
        (under_autocast, []),
        (lambda x, a, b, bias: F.linear(x, a + b), []),
        (lambda x, a, b, bias: F.linear(x.repeat(6, 1, 1), a), []),
    ],
)
def test_the_pass_fuses_only_what_it_can_keep_the_same(function, expected):
    assert launches_in(function, torch.float16) == expected


def launches_in(function, dtype):
    seen = []

    def backend(gm, example_inputs):
        seen.append(copy_graph_module(gm)[0])
        fuse_projections(seen[0])
        return seen[0]

    inputs = [random(*shape, dtype=dtype) / 4 for shape in ((3, 1, 32), (32, 32), (32, 32), (32,))]
    exact = function(*(each.clone() for each in inputs))
    fused = torch.compile(function, backend=backend, fullgraph=True)(*inputs)
    torch.testing.assert_close(fused, exact, rtol=0, atol=3 * torch.finfo(dtype).eps)
    return launches_of(seen[0])


@pytest.mark.parametrize("change", ["none", "float16", "power", "axis", "offset gain", "read twice", "scaled sum"])
def test_only_a_plain_rms_norm_between_projections_is_folded(change):
    def block(x, a, b, gain):
        total = torch.add(x, F.linear(x, a), alpha=2) if change == "scaled sum" else x + F.linear(x, a)
        wide = total.to(torch.float32)
        variance = wide.pow(4 if change == "power" else 2).mean(0 if change == "axis" else -1, keepdim=True)
        normed = (1 + gain if change == "offset gain" else gain) * (wide * torch.rsqrt(variance + 0.1)).to(x.dtype)
        return F.linear(normed, b) / 4 + (normed if change == "read twice" else total)

    launches = launches_in(block, torch.float16 if change == "float16" else torch.bfloat16)
    assert launches == (["1+", "n1"] if change == "none" else ["1", "1"])


def launches_in_a_model(model):
    seen = []

    def backend(gm, example_inputs):
        seen.append(sfi_compile.passes.rewrite_attention(gm))
        fuse_projections(seen[0].graph_module)
        return seen[0].bind()

    tokens = random_tokens(2, 24)
    fused, plain = (
        decode(model, step, new_cache(model, "static"), tokens, 20)
        for step in (torch.compile(model, backend=backend), model)
    )
    torch.testing.assert_close(fused, plain, rtol=0, atol=0.03)
    return launches_of(seen[0].graph_module)


FOUR_A_LAYER = ["3", "1+", "n2g", "1+", "n3", "1+", "n2g", "1", "1"]


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_a_decoder_layer_needs_four_launches(family):
    assert launches_in_a_model(tiny_model(family, torch.bfloat16, initializer_range=0.05)) == FOUR_A_LAYER


@pytest.mark.parametrize("kind", ["int8", "fp8", "int8 in groups", "int8 activations too"])
def test_so_does_one_with_torchaos_8_bit_weights_and_no_other_kind_is_touched(kind):
    quantization = pytest.importorskip("torchao.quantization")
    config = {
        "int8": quantization.Int8WeightOnlyConfig(),
        "fp8": quantization.Float8WeightOnlyConfig(),
        "int8 in groups": quantization.Int8WeightOnlyConfig(granularity=quantization.PerGroup(32)),
        "int8 activations too": quantization.Int8DynamicActivationInt8WeightConfig(),
    }[kind]
    quantization.quantize_(model := tiny_model(dtype=torch.bfloat16, initializer_range=0.05), config)
    assert launches_in_a_model(model) == ([] if " " in kind else FOUR_A_LAYER)


def test_while_drafting_a_projection_reads_an_8_bit_copy_of_all_but_the_output_layer():
    hidden, inner, last = (random(*shape, dtype=torch.float16) for shape in ((2, 1, 64), (48, 64), (48, 64)))
    copies, exact = DraftWeights(last), [ops.project(hidden, [each], [], False)[0] for each in (inner, last)]
    with copies.in_use():
        drafted = [ops.project(hidden, [each], [], False, upcoming=inner)[0] for each in (inner, last)]
    assert 0 < (drafted[0] - exact[0]).norm() < 0.02 * exact[0].norm() and torch.equal(drafted[1], exact[1])
    assert copies.nbytes == 48 * (64 + 4) and torch.equal(ops.project(hidden, [inner], [], False)[0], exact[0])
