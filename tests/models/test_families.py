"""The support matrix: in each family a short row equals dense, and a long one gets its own softmax over a sample."""

import contextlib

import pytest
import torch
import transformers
from decoding import PROMPT, SMALL, assert_close, compile_sfi, left_padding, random_tokens
from families import FAMILIES
from kernel_rig import DEVICE
from naive.following import watched
from naive.weights import naive_weights

import sfi_compile

STEPS, SHORT = 8, 23


def logits_of(model, tokens, cache):
    """Teacher-forced, through `generate`, which knows what each family needs."""

    def force(ids, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, tokens[:, ids.shape[1], None], 0)

    prompt = tokens[:, : -STEPS - 1]
    decoder = {"decoder_input_ids": prompt} if model.config.is_encoder_decoder else {}
    output = model.generate(
        prompt,
        attention_mask=left_padding(prompt, 0, 5, PROMPT - SHORT),
        **decoder,
        logits_processor=transformers.LogitsProcessorList([force]),
        cache_implementation=cache,
        max_new_tokens=STEPS + 1,
        disable_compile=True,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(output.logits, 1)


@pytest.mark.parametrize(("family", "cache"), [(each, cache) for each in FAMILIES for cache in each.caches], ids=str)
@pytest.mark.slow
def test_family(family, cache):
    model, tokens = family.build(), random_tokens(3, PROMPT + STEPS + 1).clamp(min=3)
    tokens[:, 0] = 1
    dense, compiled = logits_of(model, tokens, cache), compile_sfi(model, **SMALL, compiler="auto")
    is_dense = not family.rewritten
    expected = pytest.warns(sfi_compile.SFIWarning, match=family.reason) if is_dense else contextlib.nullcontext()
    with expected, watched() as run:
        logits = logits_of(compiled, tokens, cache)
    report = run.report
    assert (report.rewritten, len(report.skipped)) == (family.rewritten, family.skipped)
    assert all(family.reason in reason for reason in report.skipped.values())
    if is_dense:
        assert_close(logits, dense)
        return
    assert_close(logits[:, :2], dense[:, :2])  # the prefill and the first step
    if not model.config.is_encoder_decoder:  # whose decoder has no padding
        assert_close(logits[2], dense[2])
    assert (logits - dense).abs().max() > 0.005  # ten times what counts as close
    with naive_weights(model, tokens[:, PROMPT:], report.skipped, run.reading()) as naive:
        assert_close(logits, logits_of(model, tokens, cache))
    run.assert_counted(naive)
    assert report.steps == STEPS
    if DEVICE.type == "cuda" and cache == "static":  # now with CUDA graphs
        assert_close(logits_of(compiled, tokens, cache), logits)


def test_many_families_get_sfi():
    assert len({family.name for family in FAMILIES if family.rewritten}) >= 25
