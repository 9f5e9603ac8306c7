"""The cache owns the sketch: it is made in prefill, follows its pages, and is never made twice or left stale."""

import copy
import random

import pytest
import torch
from coding import error_of, plant_outliers
from decoding import assert_close, random_tokens, tiny_model
from generating import forced_logits, generate

import sfi_compile
from sfi_compile.decode.kv_cache import balances
from sfi_compile.kernels import kernels_for
from sfi_compile.models.decoder import Decoder

OPTIONS = {"sink": 2, "recent": 128, "selected": 24}


@pytest.fixture
def sketched(monkeypatch):
    """For each launch after a prefill, each row's blocks."""
    kernels, seen = kernels_for(random_tokens(1, 1).device), []
    sketch_blocks = kernels.sketch_blocks
    monkeypatch.setattr(kernels, "sketch_blocks", lambda view, spans: (seen.append(spans), sketch_blocks(view, spans)))
    return seen


def prefilled(model, ids, **settings):
    return generate(model, ids, None, 0, OPTIONS, **settings).cache


def assert_sketch_is_of_its_keys(model, cache):
    """Every block that a row claims has the sketch that a fork makes anew."""
    # In another layout a GPU sums in another order. A few values round the other way, so its check is looser.
    parts, least = (2, 0.98) if cache.device.type == "cuda" else (3, 0.999)
    stores, fresh = set(cache._sketches), copy.copy(cache)
    fresh._sketches = {}
    for store, sketch in fresh.sketch(Decoder(model), stores).items():
        for number, row in enumerate(cache.rows):
            positions = torch.arange(row.sketched * 128, device="cpu")
            where = positions * 0 + number, positions
            blocks, places = where if cache.stores[store].window else cache.page_table.locate(*where)
            for ours, theirs in zip(cache._sketches[store].tensors[:parts], sketch.tensors[:parts], strict=True):
                is_same = ours[blocks, :, places] == theirs[blocks, :, places]
                assert not row.sketched or is_same.float().mean() > least


def test_it_is_made_in_prefill_and_a_new_turn_adds_only_its_own_blocks_and_is_fast_at_once(sketched):
    model, text = tiny_model(), random_tokens(1, 800)
    cache = prefilled(model, text[:, :600])
    assert sketched == [[range(4)]] * 2 and 0 < cache.sketch_bytes < cache.nbytes
    sketched.clear()
    with sfi_compile.report() as report:
        turn = generate(model, text, None, 2, OPTIONS, cache=copy.copy(cache))
    assert sketched == [[range(4, 6)]] * 2
    assert (report.method, report.steps, report.slow_share) == ("sampled", 1, 0) and report.kv_read_share < 0.25
    assert_sketch_is_of_its_keys(model, turn.cache)
    assert_sketch_is_of_its_keys(model, cache)


def test_the_steps_read_the_caches_sketch_and_do_not_make_it_again():
    model, text = tiny_model(), random_tokens(1, 600)
    whole, spoilt = (prefilled(model, text) for _ in "ab")
    for sketch in spoilt._sketches.values():
        sketch.codes[:, :, :384] = 0
    logits = [generate(model, text, None, 3, OPTIONS, cache=each).logits[1] for each in (whole, spoilt)]
    assert (logits[0] - logits[1]).abs().max() > 0.05
    assert not any(sketch.codes[:, :, :384].any() for sketch in spoilt._sketches.values())


def test_autocast_does_not_round_it():
    model, text = tiny_model(dtype=torch.bfloat16), random_tokens(1, 600)
    with torch.autocast(text.device.type, torch.bfloat16):
        cache = prefilled(model, text)
    assert cache.rows[0].sketched == 4
    assert_sketch_is_of_its_keys(model, cache)


def test_rows_that_share_pages_sketch_them_once(sketched):
    model, document = tiny_model(), random_tokens(1, 1030)
    cache = prefilled(model, torch.cat([document.expand(3, -1), random_tokens(3, 130)], 1))
    assert cache.page_table.is_paged and sketched == [[range(9), range(8, 9), range(8, 9)]] * 2
    assert_sketch_is_of_its_keys(model, cache)


def test_other_methods_and_short_rows_get_none_and_a_loaded_cache_gets_it_in_its_first_call(sketched, tmp_path):
    model, text = tiny_model(), random_tokens(1, 600)
    for options in ({"preset": "paper"}, {"preset": "dense"}, {}):
        assert generate(model, text, None, 2, options).cache.sketch_bytes == 0
    sfi_compile.save_cache(model, cache := prefilled(model, text), tmp_path / "cache")
    loaded = sfi_compile.load_cache(model, tmp_path / "cache")
    assert loaded.sketch_bytes == 0
    ours, theirs = (torch.stack(generate(model, text, None, 3, OPTIONS, cache=each).logits) for each in (loaded, cache))
    assert_close(ours, theirs)
    assert len(sketched) == 4 and loaded.sketch_bytes > 0


@pytest.mark.parametrize(
    ("family", "overrides"), [("llama", {}), ("mistral", {"sliding_window": 1000})], ids=["plain", "in rings"]
)
@pytest.mark.filterwarnings("ignore::sfi_compile.SFIWarning")  # of prompts that replace a conversation
def test_it_is_never_stale_through_any_history_of_edits_forks_moves_and_other_methods(family, overrides):
    model, chance, rows, cache = tiny_model(family, **overrides), random.Random(0), random_tokens(1, 400), None
    claimed, forms = 0, set()
    for _ in range(12):
        kept, order = chance.randrange(100, min(rows.shape[1], 700)), chance.choices(range(len(rows)), k=2)
        prompt = torch.cat([rows[order, :kept], random_tokens(2, chance.choice([1, 130, 350]))], 1)
        options = chance.choice([OPTIONS, OPTIONS, OPTIONS | {"dense_layers": [0]}, {"preset": "dense"}])
        output = generate(model, prompt, None, chance.choice([0, 3]), options, cache=cache)
        rows, cache = output.sequences, chance.choice([output.cache, copy.copy(output.cache)])
        assert_sketch_is_of_its_keys(model, cache)
        claimed += sum(row.sketched for row in cache.rows)
        forms.add((cache.page_table.is_paged, cache.page_table.capacity))
    assert claimed > 30 and len(forms) > 2


@pytest.mark.parametrize("length", [700, 1100], ids=["in PyTorch", "long enough for the C"])
def test_outlier_channels_do_not_blind_the_scan(length, monkeypatch):
    model, prompt = tiny_model(head_dim=64), random_tokens(2, length)

    def error():
        output = generate(model, prompt, None, 12, OPTIONS | {"selected": 100})
        return error_of(torch.stack(output.logits, 1), forced_logits(model, output.sequences, torch.ones_like(prompt)))

    before = error()
    plant_outliers(model, 32)
    assert 1e-3 < error() < 1.5 * before
    balances._found.clear()
    monkeypatch.setattr(balances, "balance_of", lambda query, keys: torch.ones_like(keys[:, 0]))
    assert error() > 3 * before


def test_the_balance_is_found_once_for_a_models_weights(monkeypatch):
    model, prompt, passes, feed = tiny_model(), random_tokens(1, 400), [], balances._feed_made_up_tokens
    monkeypatch.setattr(balances, "_feed_made_up_tokens", lambda decoder: (passes.append(1), feed(decoder))[1])
    cache = [prefilled(model, prompt) for _ in range(2)][1]
    assert len(passes) == 1
    model.model.layers[0].self_attn.k_proj.weight.data[0] *= 2  # which only the cache's checksums show
    prefilled(model, prompt, cache=cache)
    assert len(passes) == 2
