"""The sines and cosines that all layers share are kept out of Inductor's kernels."""

import pytest
import torch
from decoding import assert_close, decode, new_cache, random_tokens, tiny_model

import sfi_compile
from sfi_compile.passes.rotary import share_rotary_angles
from sfi_compile.runtime import ops


@pytest.mark.parametrize(("family", "expected"), [("llama", ["cos", "sin"]), ("gpt2", [])])
def test_only_those_before_the_first_attention(family, expected):
    seen = []

    def backend(gm, example_inputs):
        seen.append(sfi_compile.passes.rewrite_attention(gm, {"trigger": "interval"}))
        share_rotary_angles(seen[0].graph_module)
        return seen[0].bind()

    model, tokens = tiny_model(family), random_tokens(2, 24)
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.sin())
    ours, plain = (
        decode(model, step, new_cache(model, "static"), tokens, 20)
        for step in (torch.compile(model, backend=backend), model)
    )
    assert_close(ours, plain)
    unfused = seen[0].graph_module.graph.nodes
    assert [node.args[1] for node in unfused if node.target is ops.unfused] == expected
