"""Random conversations, in which trees, shared prefixes, cut rows and ended rows all meet in one cache."""

import random

import pytest
import torch
from decoding import assert_close, left_padding, random_tokens, tiny_model
from drafting import set_costs
from generating import generate

import sfi_compile
from sfi_compile.decode.engine.loop import Loop

FEW, ROWS, NEW = 8, 3, 14
MODELS = {"llama": {}, "gemma3_text": {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}}


def next_prompts(texts, dice):
    """Each row goes on from any text, or from a part of it."""
    starts = [dice.choice(texts) for _ in range(ROWS)]
    starts = [each[: len(each) - dice.choice([0, 0, 1, 9, 30])] for each in starts]
    return [torch.cat([each, random_tokens(1, dice.choice([0, 1, 20]))[0] % FEW]) for each in starts]


@pytest.mark.usefixtures("costs_of_a_gpu")
@pytest.mark.parametrize("family", MODELS)
def test_every_turn_has_the_dense_models_logits_in_any_mode(family, rounds, monkeypatch):
    """The rows are short enough to be read whole."""
    dice, model, begin = random.Random(0), tiny_model(family, vocab_size=FEW, **MODELS[family]), Loop.__init__

    def queueing_ahead_at_times(loop, *given):
        begin(loop, *given)
        loop.on_gpu |= dice.random() < 0.5

    monkeypatch.setattr(Loop, "__init__", queueing_ahead_at_times)
    texts, cache, reused = [random_tokens(1, 500)[0] % FEW], None, 0
    with sfi_compile.report() as report:
        for _ in range(8):
            set_costs(monkeypatch, draft=99, verification=dice.choice([1, 1, 99]))
            prompts, limits = next_prompts(texts, dice), [dice.choice([1, 5, NEW, NEW]) for _ in range(ROWS)]
            ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
            mask = left_padding(ids, *(ids.shape[1] - len(each) for each in prompts))
            settings = dice.choice([{}, {"exact": True}, {"drafts": True}]) | {"pad_token_id": 0, "cache": cache}
            settings |= dice.choice([{}, {"do_sample": True}, {"do_sample": True, "suppress_tokens": [1]}])
            output = generate(model, ids, mask, limits, output_logprobs=True, **settings)
            cache, reused, texts = output.cache, reused + min(output.reused_tokens), []
            for row, (prompt, limit) in enumerate(zip(prompts, limits, strict=True)):
                texts.append(torch.cat([prompt, new := output.sequences[row, ids.shape[1] :][:limit]]))
                expected = model(texts[-1][None, :-1]).logits[0, -limit:]
                assert_close(torch.stack(output.logits, 1)[row, :limit], expected)
                assert_close(output.logprobs[row, :limit], expected.log_softmax(1).gather(1, new[:, None])[:, 0])
    assert rounds and reused > 500 and "shared-prefix" in report.method
