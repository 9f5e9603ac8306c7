"""A long prompt's ways, on every type of model that the screen runs: compiled regions, a sample, and codes."""

import json

import pytest
import torch
from decoding import compile_sfi
from kernel_rig import DEVICE
from prefilling import shrink_fusion, shrink_prefill
from screen import RESULTS, RUNS
from shrinking import TEXT_IDS, tiny
from transformers.models.big_bird import modeling_big_bird

import sfi_compile
from sfi_compile.decode.kv_cache.balances import balances_of
from sfi_compile.decode.kv_cache.forms import codable_stores
from sfi_compile.models.decoder import Decoder

TYPES = [name for name, (outcome, _) in json.loads(RESULTS.read_text())["types"].items() if outcome == RUNS]
TYPES.remove("blenderbot")  # which has too few positions
IS_CAUSAL = hasattr(modeling_big_bird, "create_causal_mask")
MARKS = {"big_bird": pytest.mark.skipif(not IS_CAUSAL, reason="it looks ahead in this transformers"), "gemma3_text": ()}
EVERY_TYPE = [pytest.param(each, marks=MARKS.get(each, pytest.mark.by_hand)) for each in TYPES]
ONE_TOKEN = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True, "do_sample": False}
EVERYTHING = {"prefill": "sampled", "prefill_limit": 0}
pytestmark = pytest.mark.filterwarnings("ignore::sfi_compile.SFIWarning")


@pytest.mark.parametrize("name", EVERY_TYPE)
def test_the_logits_are_those_of_a_plain_prefill(name, monkeypatch):
    shrink_prefill(monkeypatch)
    shrink_fusion(monkeypatch)
    model, ids = tiny(name), torch.randint(TEXT_IDS.start, TEXT_IDS.stop, (1, 160)).to(DEVICE)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def ours(**options):
        return sfi_compile.generate(model, **inputs, options=options, prefill_chunk_size=96, **ONE_TOKEN).logits[0]

    def assert_alike(actual, expected):
        assert (actual - expected).abs().max() <= 1e-3 * expected.std()

    with sfi_compile.report() as report:
        fused = ours(compiler="inductor", **EVERYTHING)
    assert "model" not in report.dense_prefill
    assert_alike(fused, ours(compiler="eager", prefill="dense"))
    one_liner = compile_sfi(model, **EVERYTHING).generate(**inputs, **ONE_TOKEN).logits[0]
    assert_alike(one_liner, model.generate(**inputs, **ONE_TOKEN).logits[0])


@pytest.mark.parametrize("name", EVERY_TYPE)
def test_the_balance_is_found_and_a_low_bit_cache_stays_near_a_plain_one(name):
    model, ids = tiny(name), torch.randint(TEXT_IDS.start, TEXT_IDS.stop, (1, 100)).to(DEVICE)
    stores, balances = (decoder := Decoder(model)).spec.stores, balances_of(decoder)
    assert all(balances[number].shape == store[:2] for number, store in enumerate(stores) if not store.is_latent)
    if codable_stores(decoder):
        settings = {"options": {"compiler": "eager"}, "prefill_chunk_size": 50, **ONE_TOKEN}
        coded, plain = (
            sfi_compile.generate(model, ids, torch.ones_like(ids), cache_dtype=each, **settings).logits[0]
            for each in ("k6v6", "model")
        )
        assert (coded - plain).norm() < 0.2 * plain.norm()
