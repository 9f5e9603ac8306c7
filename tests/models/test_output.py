"""The result of `sfi_compile.generate` as one of transformers' outputs."""

import copy
import dataclasses

import torch
from decoding import assert_close, random_tokens, sfi_options, tiny_model
from generating import FULL, generate

import sfi_compile


def test_the_result_is_transformers_output_with_its_keys_in_their_order():
    model, prompt = tiny_model(), random_tokens(2, 20)
    ours = generate(model, prompt, new=3, output_scores=True)
    theirs = model.generate(prompt, max_new_tokens=3, output_scores=True, **FULL)
    assert isinstance(ours, type(theirs)) and list(ours.keys()) == list(theirs.keys())
    assert ours["sequences"] is ours[0] is ours.sequences and ours[:2][1] is ours.scores
    assert_close(ours["logits"], theirs["logits"])
    assert ours.cache is ours.past_key_values is ours["cache"] is ours["past_key_values"] is ours.to_tuple()[-1]
    assert (ours.reused_tokens, ours.cancelled, ours.logprobs, ours.attentions) == ((0, 0), False, None, None)


def test_what_was_not_asked_for_is_no_key_and_a_copy_keeps_all():
    model, prompt = tiny_model(), random_tokens(1, 20)
    cache = generate(model, prompt, new=0).cache
    output = sfi_compile.generate(model, prompt, None, 2, sfi_options(), cache=cache, return_dict_in_generate=True)
    assert len(output) == 2 and "logits" not in output and output.logits is output.scores is None
    for other in (copy.copy(output), copy.deepcopy(output), dataclasses.replace(output)):
        assert other.reused_tokens == output.reused_tokens == (19,) and other.cache.nbytes == cache.nbytes
        assert torch.equal(other.sequences, output.sequences)
