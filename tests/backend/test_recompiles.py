"""What changes at each step must not take a graph for each step, or must say which guard makes it so."""

import pytest
from decoding import PROMPT, SMALL, assert_close, assert_sampled, compile_sfi, random_tokens, tiny_model, unique_graphs
from generating import generate
from naive.following import check_steps, watched
from own_decoder import ROWS, Decoder, check_follows_the_method, run, run_naive, sdpa

import sfi_compile


def counts_its_position(layer, q, k, v, step):
    start = layer.position
    layer.position += k.shape[2]
    layer.keys[:, :, start : layer.position], layer.values[:, :, start : layer.position] = k, v
    return sdpa(q, layer.keys[:, :, : layer.position], layer.values[:, :, : layer.position])


def test_a_position_in_a_python_int_on_the_module_takes_two_graphs():
    model, tokens, before = Decoder(counts_its_position), random_tokens(ROWS, PROMPT + 23), unique_graphs()
    for layer in model.layers:
        layer.position = PROMPT
    with watched() as ours:
        logits = run(model, tokens, compile_sfi(model, **SMALL, compiler="auto"))
    assert_close(logits, run_naive(ours.reading(), tokens))
    assert_sampled(ours.report)
    assert (unique_graphs() - before, ours.report.steps) == (2, 23)


@pytest.mark.slow
def test_models_of_one_class_and_other_sizes_follow_the_method():
    """Their sizes are Python ints on modules too, so they become symbols."""
    for sizes in ({}, {"head_dim": 16, "num_key_value_heads": 1}, {"head_dim": 8, "num_attention_heads": 8}):
        model, tokens = tiny_model(**sizes), random_tokens(2, PROMPT + 6)
        check_steps(model, compile_sfi(model, **SMALL, compiler="auto"), "static", tokens, replayed=True)


def test_another_cause_is_named_at_the_fifth_step():
    def attend(layer, q, k, v, step):
        place = [*range(PROMPT + 99)][step.index]  # so Dynamo must know the number
        layer.keys[:, :, place], layer.values[:, :, place] = k[:, :, 0], v[:, :, 0]
        return sdpa(q, layer.keys, layer.values, step.valid)

    with pytest.warns(
        sfi_compile.SFIWarning, match=r"keeps compiling forward again.*guard fails: index == 253"
    ) as told:
        check_follows_the_method(attend, uses_index=True)
    assert [each.category for each in told].count(sfi_compile.SFIWarning) == 1


@pytest.mark.slow
def test_the_loop_names_it_too():
    model = tiny_model()
    model.model.norm.calls = 0

    def count(module, inputs):
        module.calls += 1

    model.model.norm.register_forward_pre_hook(count)
    with pytest.warns(sfi_compile.SFIWarning) as caught:
        generate(model, random_tokens(1, 20), new=7)
    assert model.model.norm.calls == 7
    assert any("keeps compiling" in str(each.message) and "calls ==" in str(each.message) for each in caught)
