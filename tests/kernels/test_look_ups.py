"""A query that asks for one position finds it: whatever the keys' offset and scale, the budget, or earlier edits."""

import pytest
import torch
from kernel_rig import DEVICE, Rig, random

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on masked-out lanes

FLAVOURS = ["triton", "reference", *["cpu"] * (DEVICE.type == "cpu")]
LENGTH, GROUP, SIZE = 1100, 8, 64


def asking_for(keys, places):
    """A query head for each, with a logit of 16 there."""
    wanted = keys[:, :, places].transpose(1, 2)
    return wanted * 16 * keys.shape[3] ** 0.5 / wanted.square().sum(3, keepdim=True)


def sampled(rig, query, keys, values):
    for end in (keys.shape[2] - 1, keys.shape[2]):
        output = rig.step(query, keys[:, :, :end], values[:, :, :end], None)
    assert rig.selects.all()
    return output


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize("seed", range(3))
def test_what_changes_no_softmax_changes_no_chance(flavour, seed):
    """One vector is added to all keys, or K is scaled up and Q down."""
    torch.manual_seed(seed)
    keys, values = (random(1, 1, LENGTH, SIZE) for _ in "kv")
    places = torch.cat([torch.randint(4, 128, (GROUP // 2,)), torch.randint(128, 900, (GROUP // 2,))])
    query, offset, power = asking_for(keys, places), random(SIZE) * 10.0 ** (1 + seed), 17 + 10 * seed
    dense = torch.nn.functional.scaled_dot_product_attention(query, keys, values, enable_gqa=True)
    weights = []
    for shift, factor in ((0, 1), (offset, 1), (0, 2.0**power), (offset, 0.7**power)):
        rig = Rig(flavour, layers=1, selected=64, recent=128)
        output = sampled(rig, query / factor, (keys + shift) * factor, values)
        assert (output - dense).abs().max() < 0.05
        weights.append(rig.scratch.weights[0, 4 : LENGTH - 128].view(torch.bfloat16).float().log())
        assert (weights[-1] - weights[0]).abs().quantile(0.98) < 0.05


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_a_row_with_outlier_channels_finds_its_own_balance_and_keeps_it(flavour):
    keys, values = (random(2, 1, LENGTH, SIZE) for _ in "kv")
    query, factors = asking_for(keys, torch.randint(4, 900, (GROUP,))), torch.ones(2, 1, 1, SIZE, device=DEVICE)
    factors[1, ..., 5:7] = 70
    dense = torch.nn.functional.scaled_dot_product_attention(query, keys, values, enable_gqa=True)
    rig = Rig(flavour, layers=1, selected=64, recent=128)
    for end, own in ((LENGTH - 2, query), (LENGTH - 1, query), (LENGTH, query / factors)):
        output = rig.step(own / factors, (keys * factors)[:, :, :end], values[:, :, :end], None)
        assert end != LENGTH - 1 or (rig.selects.all() and (output - dense).abs().max() < 0.05)
    assert torch.equal(rig.adapter.buffers.sketches[0].balance, factors[:, 0].clamp(max=16))


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_a_budget_below_the_number_of_strata_still_reads_from_each(flavour):
    keys, values = 0.3 * random(1, 3, 6000, 32), torch.zeros(1, 3, 6000, 16, device=DEVICE)
    query = random(1, 3, 1, 32)
    for head in range(3):  # one in each stratum
        keys[0, head, 960 + 16 * head], values[0, head, 960 + 16 * head] = 5 * query[0, head, 0], 1
    rig = Rig(flavour, layers=1, selected=1, recent=128, tolerance=0)
    assert sampled(rig, query, keys, values).min() > 0.9
    assert rig.counters[3] == 3 * (5999 + 4 + 3 + 128)


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_an_edit_that_nobody_announces_is_noticed_within_a_few_steps_and_no_other_step_sketches(flavour):
    keys, values = (random(1, 1, LENGTH + 12, SIZE) for _ in "kv")
    rig, places = Rig(flavour, layers=1, selected=64, recent=128), torch.arange(300, 300 + 4 * GROUP, 4)
    sampled(rig, random(1, GROUP, 1, SIZE), keys[:, :, :LENGTH], values[:, :, :LENGTH])
    sketch = rig.adapter.buffers.sketches[0]
    codes, sketch.codes[:, :, 0] = sketch.codes[:, :, 0].clone(), 0
    for end in range(LENGTH + 1, LENGTH + 9):
        if end == LENGTH + 4:
            assert not sketch.codes[:, :, 0].any()
            keys[:, :, 300:332] *= -1
        output = rig.step(asking_for(keys, places), keys[:, :, :end], values[:, :, :end], None)
        assert rig.selects.all()
    assert torch.equal(sketch.codes[:, :, 0], codes)
    torch.testing.assert_close(output[0, :, 0], values[0, 0, places], rtol=0, atol=0.05)
