"""The experts' kernel against float64, the pass that folds routing into it, and the loop that uses both."""

import copy

import pytest
import torch
import torch.nn.functional as F
from decoding import random_tokens, tiny_model
from generating import generate
from kernel_rig import DEVICE, DTYPES, random
from shrinking import tiny

from sfi_compile.backend import lowering
from sfi_compile.kernels import is_hopper, load_kernels
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.features import experts
from sfi_compile.passes.projections import fuse_projections
from sfi_compile.runtime import ops
from sfi_compile.torch_private.graphs import copy_graph_module

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda" and not is_hopper(DEVICE), reason="needs Hopper")


def one_by_one(hidden, gate_up, down, shares, chosen):
    results = torch.zeros_like(hidden)
    for token, slot in torch.cartesian_prod(*map(torch.arange, chosen.shape)).tolist():
        gate, up = F.linear(hidden[token], gate_up[chosen[token, slot]]).chunk(2)
        results[token] += shares[token, slot] * F.linear(F.silu(gate) * up, down[chosen[token, slot]])
    return results


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("flavour", ["reference", "triton"])
@pytest.mark.parametrize("routing", ["given", "softmax", "normalised"])
@pytest.mark.parametrize(
    ("tokens", "size", "inner", "count", "top_k"),
    [(1, 272, 48, 5, 1), (3, 48, 272, 12, 3), pytest.param(2, 2048, 768, 128, 8, marks=pytest.mark.gpu)],
)
def test_the_kernel_gives_each_token_its_experts_between_two_norms(
    tokens, size, inner, count, top_k, routing, flavour, dtype
):
    hidden, residual, gain = (random(*shape, dtype=dtype) for shape in ((tokens, size), (tokens, size), (size,)))
    gate_up, down = (
        random(count, *shape, dtype=dtype) * shape[1] ** -0.5 for shape in ((2 * inner, size), (size, inner))
    )
    logits = (2 * random(tokens, count)).round().to(dtype) - 3.25  # with ties, and of both signs
    chosen = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    shares = logits.double().softmax(1).gather(1, chosen)
    shares = shares / shares.sum(1, keepdim=True) if routing == "normalised" else shares
    choice = (shares.float(), chosen) if routing == "given" else (logits, None)
    run, weights = load_kernels(flavour).experts, (gate_up.double(), down.double(), shares, chosen)
    (plain,) = run(hidden, gate_up, down, *choice, top_k, routing == "normalised")
    squares = hidden.float().square().unflatten(1, (-1, 16)).sum(2)
    outputs = run(hidden, gate_up, down, *choice, top_k, routing == "normalised", squares, 3.0, residual, gain, down[0])
    total = residual + one_by_one(F.rms_norm(hidden.double(), [size], eps=3.0), *weights)
    expected = one_by_one(hidden.double(), *weights), total, total * gain, total.square().unflatten(1, (-1, 16)).sum(2)
    for ours, exact in zip((plain, *outputs), expected, strict=True):
        assert (ours - exact).norm() < 2 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize("change", ["none", "unnormalised", "scaled", "smallest", "read twice", "other axis", "biased"])
def test_only_a_plain_softmax_and_top_k_are_folded(change):
    def block(hidden, router, gate_up, down):
        chances = F.linear(hidden, router).softmax(0 if change == "other axis" else -1, dtype=torch.float32)
        chances = chances + router[:, 0] if change == "biased" else chances
        shares, chosen = chances.topk(2, largest=False) if change == "smallest" else torch.topk(chances, 2, dim=-1)
        if change != "unnormalised":
            shares /= shares.sum(dim=-1, keepdim=True)
        if change == "scaled":
            shares *= 2
        (result,) = ops.experts(hidden, gate_up, down, shares.to(hidden.dtype), chosen, 2)
        return result + chances[:, :1] if change == "read twice" else result

    def backend(gm, example_inputs):
        fuse_projections(fused := copy_graph_module(gm)[0])
        launches.extend(fused.graph.find_nodes(op="call_function", target=ops.experts))
        return fused

    launches, shapes = [], ((3, 32), (16, 32), (16, 32, 32), (16, 32, 16))
    inputs = [random(*shape, dtype=torch.float16) / 3 for shape in shapes]
    torch.testing.assert_close(torch.compile(block, backend=backend)(*inputs), block(*inputs), rtol=0, atol=2e-3)
    assert [each.args[4] is None for each in launches] == [change in ("none", "unnormalised")]


@pytest.fixture
def step_graphs(monkeypatch):
    """The loop's graphs, fused as on Hopper."""
    seen, fuse = [], lowering.fuse_projections
    monkeypatch.setattr(experts, "has_kernel", lambda like: like.itemsize == 2)
    monkeypatch.setattr(lowering, "fuses_own_step", lambda *_: True)
    monkeypatch.setattr(lowering, "fuse_projections", lambda gm, **how: (fuse(gm, **how), seen.append(gm.graph)))
    return seen


@pytest.mark.parametrize(
    ("family", "rows", "launches", "routes"),
    [("qwen3_moe", 2, 2, True), ("qwen3_moe", 9, 0, False), ("mixtral", 1, 2, True), ("glm4_moe", 1, 2, False)],
)
def test_a_step_runs_its_experts_on_the_kernel_and_errs_no_more_than_transformers(
    family, rows, launches, routes, step_graphs
):
    counts = {"qwen3_moe": {"num_experts": 16, "norm_topk_prob": True}, "mixtral": {"num_local_experts": 16}}
    more = {"n_routed_experts": 16, "num_experts_per_tok": 2, "first_k_dense_replace": 0, "moe_intermediate_size": 32}
    model = tiny_model(family, torch.bfloat16, initializer_range=0.1, **counts.get(family, more))
    wide, own = copy.deepcopy(model).float(), model.get_experts_implementation()
    output = generate(model, random_tokens(rows, 30), None, 24, {"compiler": "auto"})
    fed = output.sequences[:, :-1]
    theirs, exact = model(fed).logits[:, 29:].float(), wide(fed).logits[:, 29:]
    # The median, since rounding now and then changes an expert.
    errors = [(each - exact).norm(dim=2).median() for each in (torch.stack(output.logits, 1), theirs)]
    assert errors[0] < 1.3 * errors[1] and model.get_experts_implementation() == own

    generate(model, random_tokens(rows, 9), None, 3, {"compiler": "auto"})
    (graph,) = step_graphs
    found = graph.find_nodes(op="call_function", target=ops.experts)
    assert [each.args[4] is None for each in found] == [routes] * launches
    assert not routes or ({"squares", "residual", "upcoming"} <= found[0].kwargs.keys())


@pytest.mark.parametrize("change", ["gelu", "own gate", "odd size", "float32", "gpt_oss"])
def test_other_experts_keep_transformers_products(change, step_graphs):
    overrides = {"gelu": {"hidden_act": "gelu"}, "odd size": {"moe_intermediate_size": 24}}.get(change, {})
    dtype = torch.float32 if change == "float32" else torch.bfloat16
    model = tiny("gpt_oss", dtype) if change == "gpt_oss" else tiny_model("qwen3_moe", dtype, **overrides)
    for layer in model.model.layers if change == "own gate" else ():
        layer.mlp.experts._apply_gate = lambda both: both.chunk(2, -1)[0]
    assert Decoder(model).experts.most_rows == 0 < Decoder(tiny_model("qwen3_moe", torch.bfloat16)).experts.most_rows
