"""Prompts that are more than ids: embeddings, an adapter's positions, images, video and audio."""

import copy

import peft
import pytest
import torch
from decoding import (
    PROMPT,
    SMALL,
    assert_close,
    assert_differs,
    assert_sampled,
    left_padding,
    random_tokens,
    tiny_model,
)
from drafting import ROOMY, drafts_of
from generating import FULL, assert_as_transformers, generate, lora
from kernel_rig import DEVICE
from shrinking import tiny

import sfi_compile


def assert_runs_in_every_mode(model, ids, mask, rounds, **inputs):
    dense = assert_as_transformers(model, ids, mask, 12, **inputs)
    with sfi_compile.report() as report:
        sparse = generate(model, ids, mask, 12, SMALL, **inputs)
    assert_sampled(report)
    assert_differs(torch.stack(sparse.logits), torch.stack(dense.logits))
    assert_as_transformers(model, ids, mask, 12, ROOMY, exact=True, **inputs)
    assert drafts_of(rounds)
    return dense


@pytest.mark.slow
def test_embeddings_stand_for_the_prompt_and_are_recognised_in_a_cache(rounds):
    model, embeddings = tiny_model(), torch.randn(2, PROMPT, 64).to(DEVICE)
    mask = left_padding(embeddings, 0, 9)
    first = assert_runs_in_every_mode(model, None, mask, rounds, inputs_embeds=embeddings, repetition_penalty=1.5)
    assert first.sequences.shape == (2, 12)
    embeddings[1, -20, 5] += 1e-3
    second = assert_as_transformers(model, random_tokens(2, PROMPT), mask, cache=first.cache, inputs_embeds=embeddings)
    assert second.reused_tokens == (PROMPT - 1, PROMPT - 29)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_an_adapter_that_adds_positions(kind, rounds):
    model = peft.get_peft_model(tiny_model(head_dim=16), kind(task_type="CAUSAL_LM", num_virtual_tokens=6)).eval()
    prompt = random_tokens(2, PROMPT)
    first = assert_runs_in_every_mode(model, prompt, mask := left_padding(prompt, 0, 9), rounds)
    assert_differs(first.logits[0], model.get_base_model()(prompt, mask).logits[:, -1])
    longer = torch.cat([first.sequences, prompt[:, :5]], 1)
    second = assert_as_transformers(model, longer, left_padding(longer, 0, 9), cache=first.cache)
    assert second.reused_tokens == (PROMPT + 17, PROMPT + 8)


def qwen_with_images(name):
    model, ids = (
        tiny(name, vision={"deepstack_visual_indexes": [0]} if "3" in name else {"fullatt_block_indexes": [0]}),
        random_tokens(2, PROMPT).clamp(min=3),
    )
    config, vision = model.config, model.config.vision_config
    for row, start in enumerate((4, 20)):
        ids[row, start], ids[row, start + 1 : start + 7] = config.vision_start_token_id, config.image_token_id
    pixels = torch.randn(48, 3 * vision.temporal_patch_size * vision.patch_size**2).to(DEVICE)
    grids = torch.tensor([[1, 4, 6], [1, 6, 4]], device=DEVICE)
    return (
        model,
        ids,
        {"pixel_values": pixels, "image_grid_thw": grids, "mm_token_type_ids": (ids == config.image_token_id).long()},
    )


def gemma_with_images(name):
    """An image's tokens see each other."""
    model, ids = (
        tiny(name, vision={"image_size": 32, "patch_size": 8}, whole={"mm_tokens_per_image": 4}),
        random_tokens(2, PROMPT).clamp(min=3),
    )
    ids[0, 4:8] = ids[1, -10:-6] = model.config.image_token_id
    return (
        model,
        ids,
        {
            "pixel_values": torch.randn(2, 3, 32, 32).to(DEVICE),
            "token_type_ids": (ids == model.config.image_token_id).long(),
        },
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "build"), [("qwen3_vl", qwen_with_images), ("gemma3", gemma_with_images)])
def test_images_are_fed_once_and_the_conversation_goes_on(name, build, rounds):
    model, ids, images = build(name)
    first = assert_runs_in_every_mode(model, ids, left_padding(ids, 0, 9), rounds, **images)

    longer = torch.cat(
        [
            first.sequences.clamp(max=99).where(torch.arange(PROMPT + 12, device=DEVICE) >= PROMPT, first.sequences),
            ids[:, -5:],
        ],
        1,
    )
    mask = left_padding(longer, 0, 9)
    types = {key: torch.nn.functional.pad(each, (0, 17)) for key, each in images.items() if "type_ids" in key}
    second = generate(model, longer, mask, 4, cache=first.cache)
    theirs = model.generate(longer, attention_mask=mask, max_new_tokens=4, **FULL, **images | types)
    assert_close(second.logits, theirs.logits)
    assert second.reused_tokens[0] >= PROMPT and second.reused_tokens[1] >= PROMPT - 9

    others = images | types | {"pixel_values": images["pixel_values"].flip(0)}
    third = assert_as_transformers(model, longer, mask, 4, cache=first.cache, **others)
    assert third.reused_tokens == (0, 0)
    longer[:, 2] += 1
    with pytest.raises(ValueError, match="Pass them again"):
        generate(model, longer, mask, 4, cache=first.cache)
    with pytest.raises(ValueError, match="Pad on the left"):
        generate(model, ids, left_padding(ids, 0, 2).flip(1), **images)


@pytest.mark.slow
def test_video_whose_positions_follow_its_frame_rate(rounds):
    model = tiny("qwen2_5_vl", vision={"fullatt_block_indexes": [0], "window_size": 112})
    ids, config, vision = random_tokens(2, PROMPT).clamp(min=3), model.config, model.config.vision_config
    for row, start in enumerate((4, PROMPT - 14)):
        ids[row, start], ids[row, start + 1 : start + 13] = config.vision_start_token_id, config.video_token_id
    videos = {
        "pixel_values_videos": torch.randn(96, 3 * vision.temporal_patch_size * vision.patch_size**2).to(DEVICE),
        "video_grid_thw": torch.tensor([[2, 4, 6], [2, 6, 4]], device=DEVICE),
        "second_per_grid_ts": torch.tensor([2.0, 9.0], device=DEVICE),
        "mm_token_type_ids": 2 * (ids == config.video_token_id).long(),
    }
    assert_runs_in_every_mode(model, ids, left_padding(ids, 0, 9), rounds, **videos)


@pytest.mark.slow
def test_audio(rounds):
    model = tiny("qwen2_audio", vision={"max_source_positions": 12, "num_mel_bins": 8})
    ids, features = random_tokens(2, PROMPT).clamp(min=3), torch.randn(2, 8, 24).to(DEVICE)
    ids[0, 4:10] = ids[1, 20:26] = model.config.audio_token_id
    sounds = {"input_features": features, "feature_attention_mask": torch.ones_like(features[:, 0]).long()}
    assert_runs_in_every_mode(model, ids, left_padding(ids, 0, 9), rounds, **sounds)


def llava_with_two_images():
    model = tiny("llava", vision={"image_size": 32, "patch_size": 8}, whole={"image_seq_length": 16})
    ids = random_tokens(2, 40).clamp(3, 90)
    ids[:, :20] = ids[0, :20].clone()
    ids[:, 1:17] = model.config.image_token_id
    return model, ids, torch.randn(2, 3, 32, 32).to(DEVICE)


def test_padded_rows_with_images_go_on_in_a_low_bit_cache_that_exact_mode_leaves_whole():
    model, ids, images = qwen_with_images("qwen3_vl")
    mask, longer = left_padding(ids, 0, 9), torch.cat([ids, ids[:, -5:]], 1)
    coded, plain = (generate(model, ids, mask, 0, cache_dtype=each, **images).cache for each in ("k6v6", "model"))
    with pytest.raises(ValueError, match=r"The cache is a low-bit one.*Pass the images"):
        generate(model, longer, left_padding(longer, 0, 9), 1, cache=coded, exact=True)
    ours, theirs = (generate(model, longer, left_padding(longer, 0, 9), 1, cache=each) for each in (coded, plain))
    assert ours.reused_tokens == (PROMPT, PROMPT - 9)
    assert 1e-4 < (ours.logits[0] - theirs.logits[0]).norm() / theirs.logits[0].norm() < 0.1


def test_rows_with_images_go_on_in_any_order():
    model, ids, pixels = llava_with_two_images()
    first = generate(model, ids, new=5, pixel_values=pixels, suppress_tokens=[model.config.image_token_id])
    longer = torch.cat([first.sequences, ids[:, -6:]], 1)
    for order in ([0, 1], [1, 0], [0, 0]):
        output = generate(model, longer[order], new=1, cache=copy.copy(first.cache))
        assert_close(output.logits[0], model(longer[order], pixel_values=pixels[order]).logits[:, -1])
        assert output.reused_tokens == (44, 44)


def test_where_the_text_does_not_tell_whose_image_is_meant_its_place_does_or_the_call_is_refused():
    model, ids, pixels = llava_with_two_images()
    cache, asked = generate(model, ids, new=0, pixel_values=pixels).cache, ids.clone()
    asked[:, 20:] = 91
    assert_close(
        generate(model, asked, new=1, cache=copy.copy(cache)).logits[0], model(asked, pixel_values=pixels).logits[:, -1]
    )
    # Swapped rows, or swapped questions? And one row that has moved, beside one that could be either.
    continued = torch.cat([torch.stack([ids[1], asked[1]]), ids[:, -3:]], 1)
    for unclear in (ids.flip(0), continued):
        with pytest.raises(ValueError, match="different images or the like. Pass them again"):
            generate(model, unclear, new=1, cache=cache)
    alike = generate(model, ids, new=0, pixel_values=pixels[[0, 0]]).cache
    assert generate(model, ids.flip(0), new=1, cache=alike).reused_tokens == (20, 20)

    weight = model.model.multi_modal_projector.linear_1.weight
    weight.neg_()
    with pytest.raises(ValueError, match="model has changed.*Pass the images"):
        generate(model, ids, new=1, cache=cache)
    weight.neg_()
    assert generate(model, ids, new=1, cache=cache).reused_tokens == (39, 39)


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_an_adapter_that_is_disabled_adds_no_positions_and_one_that_waits_for_tokens_is_refused():
    model = peft.get_peft_model(tiny_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=6))
    cache = generate(model.eval(), prompt := random_tokens(1, 20), new=0).cache
    with model.disable_adapter():
        assert_as_transformers(model, prompt, torch.ones_like(prompt), 1, cache=cache)
    with pytest.raises(ValueError, match="acts only after certain tokens"):
        generate(peft.get_peft_model(tiny_model(), lora(alora_invocation_tokens=[5])).eval(), prompt)
