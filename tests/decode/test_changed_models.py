"""A cache serves a model only while that computes what it did."""

import functools
import threading
from dataclasses import dataclass

import numpy as np
import peft
import pytest
import torch
from decoding import assert_close, assert_differs, random_tokens, tiny_model
from generating import generate, lora
from kernel_rig import DEVICE
from transformers.models.llama import modeling_llama

import sfi_compile


def optimiser_step(model, patch):
    with torch.enable_grad():
        model(ids := random_tokens(1, 9), labels=ids).loss.backward()
    torch.optim.AdamW(model.parameters(), 1e-2).step()


def swapped_layers(model, patch):
    first, second = model.model.layers
    first.mlp, second.mlp = second.mlp, first.mlp


def patched_function(model, patch):
    patch.setattr(modeling_llama, "rotate_half", lambda x: x)


CHANGES = {
    "an optimiser's step": optimiser_step,
    "load_state_dict": lambda model, patch: model.load_state_dict(tiny_model().state_dict()),
    "new parameters": lambda model, patch: model.load_state_dict(tiny_model().state_dict(), assign=True),
    "a column through .data": lambda model, patch: model.model.layers[0].self_attn.v_proj.weight.data[:, 3].neg_(),
    "a buffer": lambda model, patch: model.model.rotary_emb.inv_freq.mul_(0.5),
    "an attribute": lambda model, patch: setattr(model.model.layers[0].self_attn, "scaling", 0.5),
    "swapped layers": swapped_layers,
    "another module": lambda model, patch: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.ReLU()),
    "another forward": lambda model, patch: setattr(model.model.layers[0].mlp, "forward", torch.tanh),
    "a patched class": lambda model, patch: patch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x),
    "a patched function": patched_function,
    "a hook": lambda model, patch: model.model.layers[0].register_forward_hook(lambda module, inputs, out: -out),
}


def assert_fed_again_once(model, prompt, earlier, **settings):
    for reused in (0, 39):
        output = generate(model, prompt, new=1, cache=earlier.cache, **settings)
        assert output.reused_tokens == (reused,)
        assert_close(output.logits[0], model(prompt).logits[:, -1])
    assert_differs(output.logits[0], earlier.logits[0])


@pytest.mark.parametrize("change", CHANGES)
def test_after_a_change_the_prompt_is_fed_again(change, monkeypatch):
    model, prompt = tiny_model(), random_tokens(1, 40)
    earlier = generate(model, prompt, new=1)
    CHANGES[change](model, monkeypatch)
    assert_fed_again_once(model, prompt, earlier)


STRENGTH = 0.0


@dataclass
class Steering:
    vector: object

    def __call__(self, module, inputs, output):
        return output + self.vector

    def add(self, module, inputs, output):
        output += self.vector


def by_global(module, inputs, output):
    return output + STRENGTH


@pytest.mark.parametrize("way", ["closure", "global", "object", "method", "partial", "array", "event"])
def test_a_hook_that_steers_otherwise_is_a_change(way, monkeypatch):
    model, prompt, vector, array = tiny_model(), random_tokens(1, 40), torch.zeros(64, device=DEVICE), np.zeros(1)
    steering, table, event = Steering(0.0), {"strength": 0.0}, threading.Event()
    hook, change = {
        "closure": (lambda module, inputs, output: output + table["strength"], lambda: table.update(strength=3.0)),
        "global": (by_global, lambda: monkeypatch.setitem(globals(), "STRENGTH", 3.0)),
        "object": (steering, lambda: setattr(steering, "vector", 3.0)),
        "method": (Steering(vector).add, lambda: vector.data.add_(3)),
        "partial": (functools.partial(Steering.add, steering), lambda: setattr(steering, "vector", 3.0)),
        "array": (lambda module, inputs, output: output + array[0], lambda: array.fill(3)),
        "event": (lambda module, inputs, output: output + 3 * event.is_set(), event.set),
    }[way]
    model.model.layers[0].register_forward_hook(hook)
    earlier = generate(model, prompt, new=1)
    change()
    assert_fed_again_once(model, prompt, earlier)


@pytest.mark.parametrize("among", ["its own vectors", "the model's weights"])
def test_so_is_a_hook_that_turns_to_another_object_that_is_already_known(among):
    model, prompt = tiny_model(), random_tokens(1, 40)
    norms = model.model.norm.weight, model.model.layers[0].input_layernorm.weight.mul_(-1)
    vectors = norms if among == "the model's weights" else torch.randn(2, 64, device=DEVICE).unbind()
    state = {"all": vectors, "chosen": [[vectors[0]]]}
    model.model.layers[0].register_forward_hook(lambda module, inputs, output: output + 3 * state["chosen"][0][0])
    earlier = generate(model, prompt, new=1)
    state["chosen"][0][0] = vectors[1]
    assert_fed_again_once(model, prompt, earlier)


def test_so_is_an_attribute_of_a_users_class():
    class Scaled(torch.nn.Module):
        factor = 1.0

        def forward(self, hidden):
            return hidden * self.factor

    model, prompt = tiny_model(), random_tokens(1, 40)
    model.model.layers[0].mlp.act_fn = Scaled()
    earlier = generate(model, prompt, new=1)
    Scaled.factor = -2.0
    assert_fed_again_once(model, prompt, earlier)


def test_a_hook_that_collects_sees_only_the_prompt_and_is_no_change(tmp_path):
    model, prompt, seen = tiny_model(), random_tokens(1, 40), []
    model.model.layers[0].register_forward_hook(lambda module, inputs, output: seen.append(output))
    cache = generate(model, prompt[:, :30], new=0).cache
    assert generate(model, prompt, new=0, cache=cache).reused_tokens == (30,)
    assert [each.shape[1] for each in seen] == [30, 10]
    sfi_compile.save_cache(model, cache, tmp_path / "cache")
    assert generate(model, prompt, new=0, cache=cache).reused_tokens == (40,)
    seen += range(10**5)  # too much to look through
    assert [generate(model, prompt, new=0, cache=cache).reused_tokens for _ in range(2)] == [(0,), (0,)]


def test_adapters_that_are_switched_count_and_one_that_is_only_loaded_does_not():
    model, prompt = peft.get_peft_model(tiny_model(), lora()).eval(), random_tokens(1, 40)
    first = generate(model, prompt, new=1)
    model.add_adapter("other", lora())
    assert generate(model.eval(), prompt, new=1, cache=first.cache).reused_tokens == (39,)
    model.set_adapter("other")
    assert_fed_again_once(model, prompt, first)
    with model.disable_adapter():
        assert_fed_again_once(model, prompt, first)


def test_exact_mode_follows_too_and_a_low_bit_cache_gets_a_new_balance():
    model, prompt = tiny_model(), random_tokens(1, 40)
    exact, narrow = generate(model, prompt, new=1, exact=True), generate(model, prompt, new=1, cache_dtype="k6v6")
    model.model.layers[0].self_attn.k_proj.weight[5].mul_(10)
    assert_fed_again_once(model, prompt, exact, exact=True)
    longer = torch.cat([prompt, prompt], 1)
    fresh = functools.partial(generate, model, longer, new=1, prefill_chunk_size=20)
    assert_close(fresh(cache=narrow.cache).logits, fresh(cache_dtype="k6v6").logits)


def test_using_a_model_is_no_change_and_the_check_runs_no_pass(tmp_path, fed_in_prefill):
    model, prompt = tiny_model(), random_tokens(1, 40)
    cache = generate(model, prompt, new=0).cache
    model.generate(prompt, max_new_tokens=2, cache_implementation="static", disable_compile=True)
    model(prompt, output_hidden_states=True)
    model.save_pretrained(tmp_path)
    model.load_state_dict({name: each.clone() for name, each in model.state_dict().items()})
    model.train().eval()
    model.generation_config.top_k = model.config.pad_token_id = 7
    compiled = torch.compile(model, backend="sfi")
    assert generate(compiled, prompt, torch.ones_like(prompt), 1, cache=cache).reused_tokens == (39,)
    assert fed_in_prefill == [(1, 40), (1, 1)]
