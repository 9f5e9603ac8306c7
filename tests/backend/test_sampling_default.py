"""The default, which samples from a sketch at every step, on each way in."""

import copy

import pytest
import torch
import ways_in
from decoding import (
    assert_close,
    assert_differs,
    assert_sampled,
    compile_sfi,
    decode,
    decode_dense,
    decode_sfi,
    feed,
    left_padding,
    new_cache,
    random_tokens,
    sfi_options,
    tiny_model,
    unrounded_model,
)
from generating import generate, run_uncaptured
from kernel_rig import DEVICE
from naive.following import check_generation, slow

import sfi_compile

OPTIONS = {"sink": 4, "selected": 96, "recent": 128}
WHOLE = 4 + 128 + 3 * 96  # positions up to which a row reads everything
PROMPT, STEPS = 636, 8  # the steps cross the edge of a block of the sketch


def assert_ran(report, steps=STEPS, layers=2):
    assert_sampled(report)
    assert (report.rewritten, report.steps) == (layers, steps) and report.bytes_read_share < 0.7


ROUNDS_ALIKE = pytest.mark.skipif(
    DEVICE.type != "cpu", reason="a GPU's rounding depends on shapes, and can move a draw"
)
same_keys_on_any_path = pytest.mark.parametrize(
    "new_model", [unrounded_model, pytest.param(tiny_model, marks=[ROUNDS_ALIKE, pytest.mark.slow])]
)


@same_keys_on_any_path
def test_every_way_in_samples_with_no_tokenizer_and_no_random_state(new_model):
    """The loop is apart, since the others have no sketch in their first step."""
    model, prompt, options = new_model(), random_tokens(2, PROMPT), {**OPTIONS, "boundary_ids": None}
    mask, state, layers = left_padding(prompt, 0, 37), torch.get_rng_state(), len(model.model.layers)
    _, report = check_generation(model, lambda: generate(model, prompt, mask, STEPS + 1, options), mask, options)
    assert_ran(report, layers=layers)
    settings = ways_in.GREEDY | {"max_new_tokens": STEPS + 1, "pad_token_id": 0, "attention_mask": mask}
    one_liner = ways_in.wrapper(model, sfi_options(**options))
    output, _ = check_generation(model, lambda: one_liner(prompt, **settings), mask, options)
    fed = output.sequences[:, :-1]
    for cache in ("static", "dynamic"):
        logits, report = decode_sfi(model, cache, fed, PROMPT, left_padding(fed, 0, 37), **options)
        assert_close(logits, torch.stack(output.logits[1:], 1))
        assert_ran(report, layers=layers)
    assert torch.equal(torch.get_rng_state(), state)


@same_keys_on_any_path
def test_a_row_gives_the_same_logits_alone_and_in_any_batch_with_any_padding(new_model):
    model, prompt = new_model(), random_tokens(3, PROMPT + 2500)
    mask = left_padding(prompt, 0, 2500, PROMPT + 2500 - 20)
    together = torch.stack(generate(model, prompt, mask, STEPS, OPTIONS).logits, 1)
    for row, length in ((1, PROMPT), (2, 20)):
        with sfi_compile.report() as report:
            alone = generate(model, prompt[row : row + 1, -length:], None, STEPS, OPTIONS)
        assert_close(torch.stack(alone.logits, 1)[0], together[row])
        assert report.steps == STEPS - 1 and (report.kv_read_share < 0.7) == (length > WHOLE)


def test_it_equals_dense_until_a_scan_pays_and_then_reads_less():
    model = tiny_model()
    with sfi_compile.report() as report:
        output = generate(model, random_tokens(1, WHOLE - 5), None, 11, OPTIONS)
    logits, dense = torch.stack(output.logits[1:], 1), decode_dense(model, output.sequences[:, :-1], WHOLE - 5)
    assert_close(logits[:, :5], dense[:, :5])
    assert_differs(logits[:, 5], dense[:, 5])
    lengths = range(WHOLE - 4, WHOLE + 6)
    assert report.kv_read_share == pytest.approx((sum(lengths[:5]) + 5 * (4 + 96 + 128)) / sum(lengths))
    # Heads of 32 are padded to 64, which takes 16 bytes of codes, 2 of scale and 2 of centre.
    sketch_share = 20 / (2 * 32 * 4) * (sum(lengths[5:]) - 5 * 128) / sum(lengths)
    assert report.bytes_read_share - report.kv_read_share == pytest.approx(sketch_share, rel=0.02)


def test_a_sample_is_nearer_to_dense_than_top_k_is_where_attention_is_spread_out():
    model, tokens = tiny_model(initializer_range=0.1), random_tokens(2, 2024)
    for layer in model.model.layers:  # so that heads differ in what they read, and not only by noise
        layer.self_attn.o_proj.weight *= 4
    dense = decode_dense(model, tokens, 2000).log_softmax(-1)

    def kl(**options):
        logits, report = decode_sfi(model, "static", tokens, 2000, selected=400, recent=128, **options)
        assert report.kv_read_share < 0.7
        return (dense.exp() * (dense - logits.log_softmax(-1))).sum(-1).mean()

    assert 0 < kl() < kl(preset="paper", max_interval=4) / 2


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_the_sketch_follows_a_new_turn_a_fork_a_crop_and_a_reset(kind):
    model, tokens, other = tiny_model(), random_tokens(1, 800), random_tokens(1, 800)
    compiled, cache = compile_sfi(model, **OPTIONS), new_cache(model, kind, 800)

    def assert_as_fresh(cache, tokens, start):
        """A copy of the cache has no state."""
        fresh = copy.deepcopy(cache)
        with sfi_compile.report() as report:
            logits = [feed(compiled, cache, tokens, step, step + 1) for step in range(start, start + 4)]
        assert_ran(report, 4)
        assert_close(logits, [feed(compiled, fresh, tokens, step, step + 1) for step in range(start, start + 4)])

    decode(model, compiled, cache, tokens[:, :604], 600)
    feed(model, cache, tokens, 604, 780)
    assert_as_fresh(cache, tokens, 780)
    if kind == "static":
        cache.reset()
    else:
        cache.crop(-684)
    feed(model, cache, other, int(cache.get_seq_length()), 784)
    assert_as_fresh(cache, other, 784)


def test_a_cache_that_outgrows_its_state_keeps_its_sketch():
    model, tokens = tiny_model(), random_tokens(1, 516)
    (static, _), (dynamic, report) = (decode_sfi(model, kind, tokens, 508, **OPTIONS) for kind in ("static", "dynamic"))
    assert_close(dynamic, static)
    assert_ran(report)


@same_keys_on_any_path
def test_a_conversation_in_generate_never_meets_an_earlier_sketch(new_model):
    model, prompt = new_model(), random_tokens(1, PROMPT)
    first = generate(model, prompt, None, 4, OPTIONS)
    edited = torch.cat([prompt[:, :400], random_tokens(1, PROMPT - 400)], 1)
    second = generate(model, edited, None, STEPS, OPTIONS, cache=first.cache)
    assert_close(second.logits, generate(copy.deepcopy(model), edited, None, STEPS, OPTIONS).logits)


@pytest.mark.parametrize("way", ["counted", slow("in inference mode"), "through .data"])
def test_keys_that_are_edited_again_and_again_are_sketched_anew_at_once(way, replays):
    """A copy of the edited cache makes its own sketch, once it has taken the last step again."""
    model, tokens = unrounded_model(), random_tokens(1, PROMPT + 8)
    compiled = compile_sfi(model, **OPTIONS)
    with torch.inference_mode(way == "in inference mode"), torch.no_grad():
        decode(model, compiled, cache := new_cache(model, "static", 700), tokens[:, : PROMPT + 3], PROMPT)
        for step in (PROMPT + 3, PROMPT + 5):
            keys = cache.layers[0].keys.data if way == "through .data" else cache.layers[0].keys
            for start in (5, 84, 164, 243, 323):  # between the keys by which a row is known to continue
                keys[:, :, start : start + 72] = keys[:, :, start : start + 72].flip(3)
            twin = copy.deepcopy(cache)
            twin.layers[0].cumulative_length -= 1
            feed(compiled, twin, tokens, step - 1, step)
            for each in (step, step + 1):
                with sfi_compile.report() as report:
                    logits = feed(compiled, cache, tokens, each, each + 1)
                assert_ran(report, 1, 1)
                assert_close(logits, feed(compiled, twin, tokens, each, each + 1))
    assert bool(replays) == (DEVICE.type == "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"preset": "fast"}], ids=str)
def test_replays_equal_the_uncaptured_loop(options, replays, monkeypatch):
    """Enough rows and layers for a race between overlapping launches to show."""
    model = tiny_model(
        "qwen3",
        torch.bfloat16,
        num_hidden_layers=5,
        max_position_embeddings=32768,
        head_dim=128,
        initializer_range=0.05,
    )
    prompt = random_tokens(12, 30000)
    with sfi_compile.report() as report:
        replayed = generate(model, prompt, None, 40, options)
    assert len(replays) == 38 and report.kv_read_share < 0.9
    run_uncaptured(monkeypatch)
    assert torch.equal(torch.stack(replayed.logits), torch.stack(generate(model, prompt, None, 40, options).logits))
