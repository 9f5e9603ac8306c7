"""State belongs to a slot, and scratch to the rows of one step."""

import random as seeded

import pytest
import torch
from kernel_rig import BOUNDARY, DEVICE, dense_float64, random
from paging import CAPACITY, GROUP, HEADS, PAPER, SIZE, batch_of, run_step, shape_of, state_of

from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.step import Shape, capacity_for
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.sampled import empty_sketch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FLAVOURS = pytest.mark.parametrize("flavour", ["reference", "triton"])


class Request:
    """With a state of its own, which shows what it gets alone."""

    def __init__(self, length, options):
        self.length, self.is_new, self.alone = length, True, state_of("reference", shape_of(1), **options)
        self.keys, self.values = (random(1, HEADS, CAPACITY, SIZE) for _ in "kv")
        self.query, self.token = random(1, HEADS * GROUP, 1, SIZE), 0

    def advance(self, token=0):
        self.length, self.token, self.query = self.length + 1, token, self.query + 0.2 * torch.randn_like(self.query)

    def dense(self):
        return dense_float64(self.query, self.keys[:, :, : self.length], self.values[:, :, : self.length], None).float()


def step_together(state, slots, requests, idle=None):
    """The request `idle` is in the batch with a length of 0."""
    query, keys, values = (torch.cat([vars(each)[name] for each in requests]) for name in ("query", "keys", "values"))
    rows = [(each.length * (each is not idle), each.is_new, each.token) for each in requests]
    return run_step(
        state, batch_of(slots, *zip(*rows, strict=True)), Attention(query, KVView(keys, values), SIZE**-0.5)
    )


@FLAVOURS
@pytest.mark.parametrize("options", [PAPER, PAPER | {"layout": "packed"}], ids=["indexed", "packed"])
def test_rows_join_leave_wait_and_change_order_and_each_is_as_if_alone(flavour, options):
    chance, state, running = seeded.Random(0), state_of(flavour, shape_of(5), **options), {}
    fast_steps = reuses = 0
    for _ in range(30 if flavour == "reference" or DEVICE.type == "cuda" else 9):
        if len(running) < 2 or chance.random() < 0.4:
            reuses += (slot := chance.choice([0, 2, 4])) in running
            running[slot] = Request(chance.choice([5, 80, 125, 200]), options)
        slots = chance.sample(sorted(running), chance.randint(max(len(running) - 1, 1), len(running)))
        requests = [running[slot] for slot in slots]
        idle = requests[0] if chance.random() < 0.3 else None
        for request in requests[idle is not None :]:
            request.advance(BOUNDARY * (request.length % 5 == 0))
        outputs = step_together(state, slots, requests, idle)
        for request, output, slow in zip(requests, outputs, state.step.selects, strict=True):
            if request is idle:
                assert not output.any() and not slow.any()
                continue
            torch.testing.assert_close(output, step_together(request.alone, [0], [request])[0], rtol=0, atol=2e-5)
            assert torch.equal(slow, request.alone.step.selects[0])
            fast_steps += bool((output - request.dense()).abs().max() > 0.01)
            request.is_new = False
    assert fast_steps > 1 and reuses


@FLAVOURS
def test_a_row_past_the_scratch_reads_everything_and_selects_once_there_is_room(flavour):
    options = PAPER | {"max_interval": 100}
    state, requests = state_of(flavour, shape_of(2, scratch=384), **options), [Request(200, options) for _ in "ab"]
    for step, order in enumerate([[0, 1], [0, 1], [1], [1]]):
        for slot in order:
            requests[slot].advance()
        outputs = step_together(state, order, [requests[slot] for slot in order])
        is_dense = [
            bool((output - requests[slot].dense()).abs().max() < 2e-5)
            for slot, output in zip(order, outputs, strict=True)
        ]
        assert is_dense == [[True, True], [False, True], [True], [False]][step]
        requests[0].is_new = requests[1].is_new = False


@pytest.mark.parametrize(("slots", "length", "in_flight"), [(4, 2**16, 2**18), (256, 2**17, 2**19)])
def test_state_is_small_beside_the_tokens_in_flight(slots, length, in_flight):
    """Qwen3-4B's shapes. The second has about as many tokens as fit on an 80 GB card."""
    shape = Shape(36, slots, 8, 4, 128, 128, capacity_for(length), in_flight, torch.bfloat16, torch.device("meta"))
    state = state_of("reference", shape, preset="paper", layout="indexed")
    assert 0 < state.nbytes < 0.015 * in_flight * 147456


@pytest.mark.parametrize(("layers", "heads", "head_size", "length"), [(36, 8, 128, 2**16), (28, 4, 64, 2**15)])
def test_the_sketch_and_the_state_take_at_most_8_percent_of_the_cache(layers, heads, head_size, length):
    shape = Shape(layers, 4, heads, 4, head_size, head_size, length, 4 * length, torch.bfloat16, torch.device("meta"))
    state = state_of("reference", shape)
    sketch = sum(
        each.nbytes for each in empty_sketch(shape.zeros(4, heads, 1, head_size, dtype=shape.dtype), length).tensors
    )
    assert 0.066 < (state.nbytes + layers * sketch) / (layers * 4 * heads * length * head_size * 4) <= 0.08
