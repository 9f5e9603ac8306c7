"""Checkpoints of compressed-tensors, as they load."""

import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationStatus,
    apply_quantization_config,
    preset_name_to_scheme,
)
from decoding import (
    PROMPT,
    SMALL,
    assert_close,
    assert_differs,
    assert_sampled,
    compile_sfi,
    random_tokens,
    tiny_model,
    unique_graphs,
)
from generating import FULL, generate
from kernel_rig import DEVICE

import sfi_compile

pytestmark = pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
ROUNDS_ACTIVATIONS = pytest.mark.skipif(torch.cuda.is_available(), reason="a last bit can move one by a whole level")
WRAPS_CACHE = pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo cannot trace it, so it is refused")
SIZES = {"hidden_size": 128, "intermediate_size": 128}  # a group of weights
# The library's rounding makes tensors of its bounds. A CUDA graph can hold those only as Inductor's constants.
AS_BY_DEFAULT = {"compiler": "auto"}


def saved(folder, scheme, is_packed=True, **more):
    """A function that loads the checkpoint anew."""
    model = tiny_model(**SIZES).cpu()
    groups = {"all": preset_name_to_scheme(scheme, ["Linear"])}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"], **more))
    for module in model.modules():
        for name, scale in module.named_parameters(recurse=False):
            if name.endswith("_scale"):
                scale.fill_(0.1)
            if name.endswith("_zero_point"):
                scale.zero_()
        if hasattr(module, "quantization_status"):
            module.quantization_status = QuantizationStatus.FROZEN
    packer = ModelCompressor.from_pretrained_model(model)
    if is_packed:
        packer.compress_model(model)
    model.save_pretrained(folder)
    packer.update_config(folder)
    return lambda: transformers.AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)


@pytest.mark.parametrize(
    ("scheme", "more"),
    [
        ("W4A16", {}),
        ("W4A16", {"is_packed": False}),
        *(pytest.param(name, {}, marks=ROUNDS_ACTIVATIONS) for name in ("W8A8", "FP8", "FP8_DYNAMIC")),
        pytest.param(
            "W8A16", {"kv_cache_scheme": QuantizationArgs(type="float")}, marks=[ROUNDS_ACTIVATIONS, WRAPS_CACHE]
        ),
    ],
)
def test_the_logits_are_transformers_and_the_model_gives_the_same_afterwards(tmp_path, scheme, more):
    load, prompt = saved(tmp_path, scheme, **more), random_tokens(1, 12)
    model, theirs = load(), load().generate(prompt, max_new_tokens=4, **FULL)
    assert_close(generate(model, prompt, None, 4, AS_BY_DEFAULT).logits, theirs.logits)
    assert torch.equal(torch.stack(model.generate(prompt, max_new_tokens=4, **FULL).logits), torch.stack(theirs.logits))


@pytest.mark.parametrize("has_run", [False, True], ids=["as_loaded", "after_a_pass"])
def test_both_ways_in_sample_as_on_the_unpacked_weights_and_a_cache_is_reused(tmp_path, has_run):
    load, prompt, plain = (
        saved(tmp_path / "model", "W4A16"),
        random_tokens(1, PROMPT),
        tiny_model(**SIZES),
    )
    (unpacked := load())(prompt)
    assert not plain.load_state_dict(unpacked.state_dict(), strict=False).missing_keys

    def one_liner(model):
        return compile_sfi(model, **SMALL).generate(prompt, max_new_tokens=6, **FULL)

    def own_loop(model):
        return generate(model, prompt, None, 6, SMALL)

    for run in (one_liner, own_loop):
        model, before = load(), unique_graphs()
        if has_run:
            model(prompt)
        with sfi_compile.report() as report:
            output = run(model)
        assert_sampled(report)
        assert unique_graphs() - before <= 2, "the step is not in pieces"
        assert_close(output.logits, run(plain).logits)
    assert_differs(output.logits[1], plain.generate(prompt, max_new_tokens=2, **FULL).logits[1])

    model(prompt)
    assert generate(model, output.sequences, None, 1, SMALL, cache=output.cache).reused_tokens == (PROMPT + 5,)
    sfi_compile.save_cache(model, output.cache, path := tmp_path / "cache.safetensors")
    cache = sfi_compile.load_cache(model := load(), path)
    assert generate(model, output.sequences, None, 1, SMALL, cache=cache).reused_tokens == (PROMPT + 5,)


def test_a_cache_serves_rounded_activations_until_their_scheme_changes(tmp_path):
    model, prompt, options = saved(tmp_path, "W8A8")(), random_tokens(1, PROMPT), SMALL | AS_BY_DEFAULT
    with sfi_compile.report() as report:
        cache = generate(model, prompt, None, 3, options).cache
    assert_sampled(report)
    assert generate(model, prompt, None, 1, options, cache=cache).reused_tokens == (PROMPT - 1,)
    model.model.layers[0].self_attn.k_proj.quantization_scheme.input_activations.num_bits = 4
    assert generate(model, prompt, None, 1, options, cache=cache).reused_tokens == (0,)
