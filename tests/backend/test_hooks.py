"""A model that changes after it was compiled: the next step sees the change, by every way in."""

import warnings

import peft
import pytest
import torch
from decoding import (
    LAYERS,
    PROMPT,
    SMALL,
    assert_close,
    assert_differs,
    compile_sfi,
    decode,
    decode_dense,
    new_cache,
    random_tokens,
    sfi_options,
    tiny_model,
)
from kernel_rig import DEVICE
from naive.following import check_generation
from torch.nn.modules.module import register_module_forward_hook

import sfi_compile

NEW = 8
FULL = {"max_new_tokens": NEW, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
OPTIONS = sfi_options(**SMALL, compiler="auto")
ON_GPU = DEVICE.type == "cuda"


def one_liner(model):
    return torch.compile(model, backend="sfi", options=OPTIONS).generate


def own_loop(model):
    return lambda ids, **keywords: sfi_compile.generate(model, ids, options=OPTIONS, **keywords)


def exact(model):
    return lambda ids, **keywords: own_loop(model)(ids, exact=True, **keywords)


def logits_checked_against(model, generate, prompt, is_exact=False):
    if is_exact:
        with sfi_compile.report() as report:
            output = generate(prompt, **FULL)
        assert_close(torch.stack(output.logits[1:], 1), decode_dense(model, output.sequences[:, :-1], PROMPT))
        assert report.acceptance_rate is not None
    else:
        output, report = check_generation(model, lambda: generate(prompt, **FULL), replayed=True)
    assert report.rewritten == LAYERS
    return torch.stack(output.logits[1:], 1)


def halve_output(module, inputs, output):
    return output / 2


@pytest.mark.parametrize("way_in", [one_liner, own_loop, exact])
@pytest.mark.slow
def test_hooks_that_come_and_go_after_a_call(way_in, rounds, replays):
    model, prompt = tiny_model(), random_tokens(2, PROMPT)
    generate, mlp = way_in(model), model.model.layers[0].mlp

    def check(each=model, generate=generate):
        replays.clear()
        logits = logits_checked_against(each, generate, prompt, way_in is exact)
        assert bool(replays) == ON_GPU
        return logits

    plain = check()
    with mlp.register_forward_hook(halve_output):
        assert_differs(hooked := check(), plain)
        with mlp.register_forward_pre_hook(lambda module, inputs: -inputs[0]):
            assert_differs(check(), hooked)
    assert_close(check(), plain)

    second = tiny_model()
    second.model.layers[1].mlp.register_forward_hook(halve_output)
    check(second, way_in(second))


@pytest.mark.filterwarnings("ignore:Using `torch.compile.module.` when there are global hooks")
@pytest.mark.parametrize("way_in", [one_liner, own_loop])
@pytest.mark.slow
def test_a_hook_on_all_modules(way_in):
    model, prompt = tiny_model(), random_tokens(1, PROMPT)
    generate, kind = way_in(model), type(model.model.layers[0].mlp)
    plain = logits_checked_against(model, generate, prompt)
    with register_module_forward_hook(lambda module, inputs, output: output / 2 if type(module) is kind else None):
        assert_differs(logits_checked_against(model, generate, prompt), plain)


@pytest.mark.parametrize("way_in", [one_liner, own_loop])
@pytest.mark.slow
def test_a_module_or_its_forward_that_is_replaced(way_in):
    model, prompt = tiny_model(), random_tokens(1, PROMPT)
    generate, layers = way_in(model), model.model.layers
    plain = logits_checked_against(model, generate, prompt)
    layers[0].mlp.forward = lambda hidden: hidden
    assert_differs(patched := logits_checked_against(model, generate, prompt), plain)
    layers[1].mlp.act_fn = torch.nn.Tanh().eval()
    assert_differs(logits_checked_against(model, generate, prompt), patched)


def test_a_hook_between_two_steps_on_one_cache(replays):
    model, tokens = tiny_model(), random_tokens(1, PROMPT + 12)
    mlp, handles = model.model.layers[0].mlp, []

    def hooked_for_a_while(step_model):
        steps = iter(range(12))

        def step(ids, **keywords):
            if (number := next(steps)) == 4:
                handles.append(mlp.register_forward_hook(halve_output))
            if number == 8:
                handles.pop().remove()
            return step_model(ids, **keywords)

        return step

    compiled = compile_sfi(model, preset="paper", trigger="interval", compiler="auto")
    with sfi_compile.report() as report:
        logits = decode(model, hooked_for_a_while(compiled), new_cache(model, "static"), tokens, PROMPT)
    assert_close(logits, decode(model, hooked_for_a_while(model), new_cache(model, "static"), tokens, PROMPT))
    assert report.steps == 12 and report.slow_share < 0.5 and (len(replays) >= 9) == ON_GPU


# PEFT copies each adapter's rows from the host.
@pytest.mark.filterwarnings("ignore:SFI runs this model without CUDA graphs")
@pytest.mark.slow
def test_adapter_names_after_a_plain_call():
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model, prompt = peft.get_peft_model(tiny_model(), lora), random_tokens(2, PROMPT)
    model.add_adapter("other", lora)
    compiled = compile_sfi(model.eval())

    def logits(each, **keywords):
        return torch.stack(each.generate(prompt, **FULL, **keywords).logits)

    assert_close(plain := logits(compiled), logits(model))
    for names in (["other", "__base__"], ["default", "other"]):
        with sfi_compile.report() as report:
            assert_close(mixed := logits(compiled, adapter_names=names), logits(model, adapter_names=names))
        assert_differs(mixed, plain)
        assert (report.rewritten, report.steps) == (LAYERS, NEW - 1)


@pytest.mark.parametrize("way_in", [one_liner, own_loop])
def test_a_hook_that_collects_gets_every_step(way_in, changed_objects):
    model, prompt, seen = tiny_model(), random_tokens(1, PROMPT), {}

    def add_up(module, inputs, output):
        seen["sum"] = seen.get("sum", 0) + output[:, -1]

    model.lm_head.register_forward_hook(add_up)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        output = way_in(model)(prompt, **FULL)
    assert_close(seen["sum"], sum(output.logits))
    assert sum(map(len, changed_objects)) == (way_in is own_loop)
    told = [str(each.message) for each in caught if each.category is sfi_compile.SFIWarning]
    assert len(told) == (ON_GPU and way_in is own_loop) and all("changes the Python object" in each for each in told)
