"""Each kind of layer in `sfi_compile.generate`, on a padded batch whose prompts are longer than any window."""

import pytest
import torch
import transformers
from decoding import PAPER, SMALL, assert_close, assert_differs, left_padding, random_tokens, tiny_model
from drafting import ROOMY, drafts_of
from generating import FULL, assert_as_transformers, forced_logits, generate
from kernel_rig import DEVICE
from naive.following import watched
from naive.weights import naive_weights
from shrinking import WINDOW, tiny

import sfi_compile
from sfi_compile.models.decoder import Decoder

LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
CHUNKED = {"layer_types": ["chunked_attention", "full_attention"], "no_rope_layers": [1, 0], "moe_layers": [0, 1]}
# The type, its attention, its settings, and how many layers get SFI and stay dense.
KINDS = {
    "windows": ("gemma3_text", None, {}, 1, 1),
    "shared K and V": ("gemma4_text", None, {}, 2, 2),
    "sink logits": ("gpt_oss", "eager", {}, 1, 1),
    "a cap": ("gemma2", "eager", {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4}, 1, 1),
    "chunks": ("llama4_text", None, CHUNKED | {"num_hidden_layers": 2, "floor_scale": 8}, 1, 1),
    "gated delta": ("qwen3_next", None, {}, 1, 0),
    "gated delta, with axes": ("qwen3_5_text", None, {}, 1, 0),
    "state space": ("granitemoehybrid", None, {}, 1, 0),
    "convolution": ("lfm2", None, {}, 1, 0),
    "long rotary": ("phi3", None, {"rope_parameters": LONGROPE, "original_max_position_embeddings": 30}, 2, 0),
    "experts in a loop": ("qwen3_moe", "eager", {}, 2, 0),
}
LATENT = ("deepseek_v3", None, {"num_attention_heads": 18, "num_key_value_heads": 18, "hidden_size": 72})
SAYS_IT_IS_LATENT = pytest.mark.filterwarnings("ignore:.*it is latent attention")
PROMPT = 50


def model_of(kind, dtype=torch.float32):
    name, attention, settings, *_ = LATENT if kind == "latent" else KINDS[kind]
    model = tiny(name, dtype, attention, **settings)
    if kind == "experts in a loop":
        model.set_experts_implementation("eager")
    return model


def padded_batch(length=PROMPT):
    prompt = random_tokens(3, length).clamp(min=3)
    return prompt, left_padding(prompt, 0, 9, length - 3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_it_equals_transformers_then_follows_the_method_and_is_exact(kind, rounds, changed_objects, replays):
    model, (prompt, mask), counts = model_of(kind), padded_batch(), KINDS[kind][3:]
    with sfi_compile.report() as report:
        assert_as_transformers(model, prompt, mask, 24, ours={"prefill_chunk_size": 21})
    assert (report.rewritten, len(report.skipped), report.steps) == (*counts, 23)
    assert len(replays) == 22 * (DEVICE.type == "cuda")

    for options, length in ((SMALL, 500), (PAPER | {"selector": sfi_compile.PaperSelector(lambda_clip=0)}, PROMPT)):
        ids, valid = padded_batch(length)
        with watched(options) as run:
            output = generate(model, ids, valid, 12, options)
        logits = torch.stack(output.logits, 1)
        assert_differs(logits, forced_logits(model, output.sequences, valid))
        with naive_weights(model, output.sequences[:, length:], run.report.skipped, run.reading()) as naive:
            assert_close(logits, forced_logits(model, output.sequences, valid))
        run.assert_counted(naive)
        assert output.cache.page_table.is_paged == (length == 500)

    assert_as_transformers(model, prompt, mask, 24, ROOMY | {"selected": 10}, exact=True)
    drafts = drafts_of(rounds)
    assert any(0 < accepted < drafted for drafted, accepted, _ in drafts), "so state was rolled back"
    assert changed_objects == [[], []], "or a GPU could not replay them"


@pytest.mark.parametrize("exact", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_latent_attention_is_dense_on_its_compressed_cache_and_says_why(exact, rounds):
    model, prompt = model_of("latent"), random_tokens(2, 900).clamp(min=3)
    prompt[:, -30:] = prompt[:, :30]
    mask, options = left_padding(prompt, 0, 700), {"selected": 8, "recent": 128}
    with sfi_compile.report() as report, pytest.warns(sfi_compile.SFIWarning, match="runs dense.*latent attention"):
        output = assert_as_transformers(model, prompt, mask, 12, options, exact=exact)
    assert report.rewritten == 0 and ["latent" in reason for reason in report.skipped.values()] == [True] * 2
    assert output.cache.nbytes == 2 * (8 + 2) * 128 * (24 + 8) * 4


@pytest.fixture
def untuned():
    """Inductor's tuning compiles each kernel several times. Other tests keep it."""
    from torch._inductor import config

    with config.patch({"triton.autotune_pointwise": False}):
        yield


@pytest.mark.gpu
@pytest.mark.compiles_long
@SAYS_IT_IS_LATENT
@pytest.mark.parametrize("kind", [*KINDS, "latent"])
def test_on_inductor_in_16_bits_it_replays_and_is_as_near_to_float32_as_transformers(kind, rounds, replays, untuned):
    model, wide, (prompt, mask) = model_of(kind, torch.bfloat16), model_of(kind), padded_batch(300)
    wide.load_state_dict(model.state_dict())
    for exact in (False, True):
        replays.clear()
        with sfi_compile.report() as report:
            output = generate(model, prompt, mask, 30, {"compiler": "auto", **(ROOMY if exact else {})}, exact=exact)
        theirs, truth = (forced_logits(each, output.sequences, mask) for each in (model, wide))
        errors = [(each - truth).norm(dim=2).median() for each in (torch.stack(output.logits, 1), theirs)]
        first_runs = 2 + len({plan.width for plan, _ in rounds})
        assert errors[0] < 1.5 * errors[1] and len(replays) >= max(report.steps - first_runs, 1)


def test_a_windows_cache_is_only_as_long_as_it():
    model = tiny("mistral", sliding_window=WINDOW)
    with pytest.warns(sfi_compile.SFIWarning, match="runs dense.*sliding window"):
        cache = assert_as_transformers(model, *padded_batch(2100), 4).cache
    assert not cache.pools and {each.shape[2] for each in cache.local} == {32}


@pytest.mark.parametrize("exact", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_longrope_feeds_all_again_where_its_frequencies_change(exact, rounds, fed_in_prefill):
    model, prompt = model_of("long rotary"), random_tokens(2, 25).clamp(min=3)
    mask = left_padding(prompt, 0, 9)
    output = generate(model, prompt, mask, [12, 9], ROOMY if exact else None, exact=exact)
    assert fed_in_prefill == [(2, 25), (2, 31)]
    for step, logits in enumerate(output.logits[:9]):
        seen = torch.cat([mask, mask.new_ones(2, step)], 1)
        positions = (seen.cumsum(1) - 1).clamp(min=0)
        assert_close(logits, model(output.sequences[:, : 25 + step], seen, positions).logits[:, -1])
    assert generate(model, output.sequences[:1], None, 1, cache=output.cache).reused_tokens == (36,)
    assert generate(model, output.sequences[:1, :29], None, 1, cache=output.cache).reused_tokens == (0,)


def test_dynamic_scaling_follows_the_length_at_every_step():
    model = tiny_model(rope_parameters={"rope_type": "dynamic", "factor": 8.0}, max_position_embeddings=30)
    for length in (25, 40):
        model.model.rotary_emb(torch.ones(1, device=DEVICE), torch.zeros(1, 1, device=DEVICE))  # forgets the last
        assert_as_transformers(model, *padded_batch(length), 14)


def test_a_mixer_that_cannot_resume_gets_its_prompt_in_one_pass(fed_in_prefill):
    model, (prompt, _) = tiny("jamba"), padded_batch()
    first = assert_as_transformers(model, prompt[:1], None, 4, ours={"prefill_chunk_size": 21})
    second = assert_as_transformers(model, first.sequences, None, 4, cache=first.cache)
    assert fed_in_prefill == [(1, 50), (1, 54)] and second.reused_tokens == (0,)


@pytest.mark.parametrize("exact", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_autocast(exact, rounds):
    model, prompt = tiny_model(), random_tokens(2, 40)
    for _ in range(2):  # the second would meet any weights that the first block had cast
        with torch.autocast(DEVICE.type, torch.bfloat16):
            output = generate(model, prompt, None, 10, ROOMY if exact else None, exact=exact)
            theirs = model(output.sequences).logits[:, 39:-1]
        truth = model(output.sequences).logits[:, 39:-1]
        assert 0 < (torch.stack(output.logits, 1) - truth).norm() < 1.5 * (theirs - truth).norm()
    assert output.cache.pools[0].dtype == torch.bfloat16
    with pytest.raises(ValueError, match="under the torch.autocast setting"):
        generate(model, output.sequences, cache=output.cache)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mpt", "its attention has a position bias"),
        ("diffllama", "does not read the K and V that it caches"),
        ("moshi", "mask is not the one that its layer's type calls for"),
        ("granite_swa", "scores go through logsumexp"),
        ("deepseek_v32", "layers of the type"),
        ("recurrent_gemma", "keeps recurrent state outside its cache"),
        ("kosmos-2.5", "counts positions in a way of its own"),
    ],
)
def test_a_model_that_the_loop_would_get_wrong_is_refused(name, message):
    if transformers.__version__.startswith("5.17") and name in ("moshi", "recurrent_gemma"):
        message = "not causal"
    with pytest.raises(ValueError, match=f"{message}.*torch.compile"):
        generate(tiny(name), random_tokens(1, 20))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scores: scores.clamp(max=30), "go through clamp"),
        (lambda scores: scores * torch.ones(1, device=DEVICE), "go through mul"),
        (lambda scores: scores + torch.arange(scores.shape[-1], device=DEVICE) / 1e3, "position bias"),
    ],
)
def test_eager_attention_that_changes_later_is_looked_at_again(change, message, monkeypatch):
    model, prompt = tiny_model(attn_implementation="eager"), random_tokens(1, 20)
    generate(model, prompt, new=1)

    def attention(module, query, key, value, mask, scaling, **others):
        key, value = (each.repeat_interleave(2, 1) for each in (key, value))
        return ((change(query @ key.mT * scaling) + mask).softmax(-1) @ value).transpose(1, 2), None

    monkeypatch.setattr(transformers.models.llama.modeling_llama, "eager_attention_forward", attention)
    with pytest.raises(ValueError, match=message):
        sfi_compile.generate(model, prompt, max_new_tokens=1, **FULL)


@pytest.mark.parametrize("kind", ["long rotary", "convolution"])
def test_other_lengths_and_layouts_compile_nothing(kind, changed_objects):
    model = model_of(kind)
    for length, new in ((40, 3), (20, 30), (700, 2), (90, 9)):
        generate(model, *padded_batch(length), new)
    assert len(changed_objects) == 1


def test_a_window_that_the_sequence_does_not_fill_gets_sfi_until_a_later_turn_does():
    model, (prompt, mask) = tiny("gemma3_text", sliding_window=600), padded_batch(500)
    with sfi_compile.report() as report:
        first = generate(model, prompt, mask, 4, {"selected": 24, "recent": 128})
    assert (report.rewritten, first.cache.page_table.is_paged) == (2, True) and report.kv_read_share < 0.6
    longer = torch.cat([prompt, prompt[:, :200]], 1)
    with sfi_compile.report() as report:
        second = assert_as_transformers(model, longer, left_padding(longer, 0, 9, 497), 4, cache=first.cache)
    assert report.rewritten == 1 and min(second.reused_tokens[:2]) >= 491


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_low_bit_cache_stays_near_transformers_or_is_refused(kind):
    model, (prompt, mask) = model_of(kind), padded_batch()
    settings = {"cache_dtype": "k6v6", "prefill_chunk_size": 32}
    if all(store.window or store.is_latent for store in Decoder(model).spec.stores):
        with pytest.raises(ValueError, match="Cannot use cache_dtype"):
            generate(model, prompt, mask, 4, **settings)
        return
    output = generate(model, prompt, mask, 4, **settings)
    ours, theirs = torch.stack(output.logits, 1), forced_logits(model, output.sequences, mask)
    assert 1e-5 < (ours - theirs).norm() / theirs.norm() < 0.1 and output.cache.dtype == "k6v6"
