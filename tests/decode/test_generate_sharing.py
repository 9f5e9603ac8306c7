"""One document and many questions: what is fed, what is shared, and where a conversation can go back to."""

import os
import random

import pytest
import torch
from decoding import PAPER, SMALL, assert_close, left_padding, random_tokens, tiny_model, unrounded_model
from drafting import ROOMY
from generating import assert_as_transformers, generate
from kernel_rig import DEVICE
from naive.following import check_generation, slow
from shrinking import tiny
from torch.nn.utils.rnn import pad_sequence

from sfi_compile.decode.kv_cache import rows as rows_module

POSITION_BYTES = 2 * 2 * 2 * 32 * 4


def batch_of(rows):
    padded = (
        pad_sequence(each, batch_first=True, padding_side="left") for each in (rows, list(map(torch.ones_like, rows)))
    )
    return tuple(padded)


def questions_on(document, *lengths):
    return batch_of([torch.cat([document[0], random_tokens(1, length)[0]]) for length in lengths])


@pytest.mark.parametrize("exact", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_documents_cache_serves_batches_of_questions_in_its_own_pages(exact, fed_in_prefill, rounds):
    model, document = tiny_model(), random_tokens(1, 1000)
    first = generate(model, document, new=0)
    assert torch.equal(first.sequences, document) and first.reused_tokens == (0,) and fed_in_prefill == [(1, 1000)]
    for lengths in ((5, 9, 30), (7, 3, 4)):
        fed_in_prefill.clear()
        ids, mask = questions_on(document, *lengths)
        output = assert_as_transformers(model, ids, mask, 8, ROOMY if exact else None, first.cache, exact)
        assert output.reused_tokens == (1000,) * 3 and fed_in_prefill == [(3, max(lengths))]
        pages, sketch_bytes = 7 + 3 + (max(lengths) == 30), first.cache.sketch_bytes
        assert first.cache.nbytes - sketch_bytes == pages * 128 * POSITION_BYTES
        assert sketch_bytes == pages * 128 * 88 * exact  # only the drafts' budget is small enough to need one


@pytest.mark.parametrize(
    ("new_model", "options"), [(unrounded_model, SMALL), slow(tiny_model, PAPER)], ids=["default", "paper"]
)
@pytest.mark.usefixtures("rows_apart")
def test_sfi_gives_a_row_in_shared_pages_what_it_gives_it_alone(new_model, options):
    model, (ids, mask) = new_model(), questions_on(random_tokens(1, 600), 200, 200)
    shared, _ = check_generation(model, lambda: generate(model, ids, mask, 6, options), mask, options)
    assert shared.cache.page_table.is_paged
    for row in range(2):
        alone = generate(model, ids[None, row], None, 6, options)
        assert_close(torch.stack(shared.logits)[:, row], torch.stack(alone.logits)[:, 0])


def test_a_batch_feeds_each_shared_start_once(fed_in_prefill):
    model, (system, first, second, other) = tiny_model(), random_tokens(4, 600)
    rows = [
        torch.cat([system, document, torch.tensor([end], device=DEVICE)])
        for document in (first, second)
        for end in (1, 2)
    ]
    assert_as_transformers(model, *batch_of([*rows, other]), 4)
    assert sum(rows * tokens for rows, tokens in fed_in_prefill) <= 4 * 600 + 4 + 5


def test_several_sequences_share_their_prompt(fed_in_prefill):
    model, prompt, sampled = tiny_model(), random_tokens(2, 300), {"do_sample": True, "seed": 3}
    mask = left_padding(prompt, 0, 9)
    output = generate(model, prompt, mask, num_return_sequences=3, **sampled)
    assert fed_in_prefill == [(2, 300)] and output.cache.nbytes == (2 * 2 + 6) * 128 * POSITION_BYTES
    assert len(output.sequences.unique(dim=0)) == 6
    repeated = generate(model, prompt.repeat_interleave(3, 0), mask.repeat_interleave(3, 0), **sampled)
    assert torch.equal(output.sequences, repeated.sequences)
    assert_close(output.logits, repeated.logits)


def test_a_ragged_batch_takes_the_memory_of_its_tokens():
    prompt = random_tokens(4, 1500)
    cache = assert_as_transformers(tiny_model(), prompt, left_padding(prompt, 1490, 0, 1300, 1499)).cache
    assert cache.nbytes == (1 + 12 + 2 + 1) * 128 * POSITION_BYTES


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_next"])
def test_windows_and_recurrent_state_go_back_to_the_document(name):
    model, document = tiny(name), random_tokens(1, 300).clamp(min=3)
    cache = generate(model, document, new=0).cache
    ids, mask = questions_on(document, 5, 90)
    first = assert_as_transformers(model, ids, mask, 40, cache=cache)
    longer = torch.cat([first.sequences, random_tokens(2, 3)], 1)
    second = assert_as_transformers(model, longer, left_padding(longer, 85, 0), cache=cache)
    third = assert_as_transformers(model, *questions_on(document, 4, 6), cache=cache)
    assert (first.reused_tokens, second.reused_tokens, third.reused_tokens) == ((300, 300), (344, 429), (284, 284))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:input_ids does not start")
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "lfm2"])
def test_any_history_of_calls_gives_what_an_empty_cache_would(name, rounds):
    model, dice, cache = tiny(name), random.Random(0), None
    texts, reused = [random_tokens(1, 600)[0].clamp(min=3)], 0
    for _ in range(14):
        starts = [dice.choice(texts) for _ in range(2)]
        starts = [each[: dice.choice([None, None, -1, -20, dice.randrange(1, len(each))])] for each in starts]
        rows = [torch.cat([each, random_tokens(1, dice.choice([1, 3, 140]))[0].clamp(min=3)]) for each in starts]
        (ids, mask), exact = batch_of(rows), dice.random() < 0.5
        ends = {"eos_token_id": dice.sample(range(3, 96), 6), "pad_token_id": 0}
        if dice.random() < 0.4:
            ends["stopping_criteria"] = [lambda ids, scores: ids[:, -1] % 9 == 0]
        if dice.random() < 0.3:
            ends["suppress_tokens"] = [0]
        output = assert_as_transformers(
            model, ids, mask, dice.choice([1, 25]), ROOMY if exact else None, cache, exact, **ends
        )
        cache, reused = output.cache, reused + sum(output.reused_tokens)
        texts = [row[row != 0] for row in output.sequences]
    assert reused > 3000


@pytest.mark.parametrize("name", ["gemma3_text", "lfm2"])
def test_each_users_turn_goes_back_to_the_last_one_after_any_number_of_tool_calls(name):
    """The template keeps thoughts during a tool loop, and drops them at the next turn."""
    model, cache, last_turn = tiny(name), None, 0
    clean = random_tokens(1, 300).clamp(min=3)
    for tool_calls in (2, 5, 3, 0):
        output = assert_as_transformers(model, live := clean, new=1, cache=cache)
        assert output.reused_tokens[0] == max(last_turn - 16, 0)
        cache, last_turn = output.cache, clean.shape[1]
        for _ in range(tool_calls):
            live = torch.cat([live, torch.full_like(live[:, :9], 2), result := random_tokens(1, 70).clamp(min=3)], 1)
            clean = torch.cat([clean, result], 1)
            generate(model, live, new=0, cache=cache)
        assert len(cache.rows[0].checkpoints) <= 4


def test_rows_are_matched_in_one_comparison_for_each(monkeypatch):
    dice, comparisons, compare = random.Random(0), [], rows_module.common_length
    monkeypatch.setattr(rows_module, "common_length", lambda *pair: (comparisons.append(None), compare(*pair))[1])
    for count in (1, 2, 40):
        held, prompts = (
            [torch.tensor(dice.choices([-7, 1, 256], k=dice.randrange(7)), dtype=torch.int64) for _ in range(count)]
            for _ in "ab"
        )
        comparisons.clear()
        shared = rows_module.common_lengths(prompts, held)
        assert len(comparisons) < 2 * count
        common = os.path.commonprefix
        assert shared.tolist() == [[len(common([one.tolist(), other.tolist()])) for other in held] for one in prompts]
