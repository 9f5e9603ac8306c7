"""Seeded random layers and histories: the Triton kernels agree with their references, and both with dense attention."""

import random as chance

import pytest
import torch
from kernel_rig import BOUNDARY, DEVICE, Rig, assert_same_selection, random

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on masked-out lanes

LENGTH = 96
SEEDS = range(10)


class Layer:
    """Random sizes, and a random choice of the terms that a model can put in its logits."""

    def __init__(self, draw, seed):
        self.rows, self.heads, self.group = draw.randint(1, 2), draw.randint(1, 2), draw.choice([1, 2, 5])
        self.keys = random(self.rows, LENGTH, self.heads, draw.choice([8, 24, 32])).transpose(1, 2)
        self.values = random(self.rows, self.heads, LENGTH, draw.choice([8, 24, 40]))
        query_heads = self.heads * self.group
        self.bias = [None, random(self.rows, 1, 1, LENGTH), random(1, query_heads, 1, LENGTH)][seed % 3]
        if seed % 3 == 2 and query_heads > 1:
            self.bias[:, 0, :, 20:50] = -torch.inf
        self.terms = {
            "cap": draw.choice([None, 3.0]),
            "sink_logits": random(query_heads, 1, 1) + 2 if seed % 2 else None,
        }
        self.valid = torch.zeros(self.rows, LENGTH, dtype=torch.bool, device=DEVICE)
        self.ends = [draw.randint(1, 80) for _ in range(self.rows)]
        for row, end in enumerate(self.ends):
            self.valid[row, draw.randrange(end) // 2 : end] = True
            self.valid[row, draw.randrange(end) : end - 1 : draw.choice([3, 100])] = False

    def query(self):
        return 2 * random(self.rows, self.heads * self.group, 1, self.keys.shape[3])

    def inputs(self):
        """K, V and the mask, with NaN wherever no head may look."""
        valid = self.valid[:, None, None]
        mask = valid if self.bias is None else self.bias.where(valid, -1e9)
        return *(each.where(valid.mT, torch.nan) for each in (self.keys, self.values)), mask

    def dense(self, query):
        keys, values = (each.double().repeat_interleave(self.group, 1) for each in (self.keys, self.values))
        logits = query.double() @ keys.mT * keys.shape[3] ** -0.5
        if cap := self.terms["cap"]:
            logits = cap * torch.tanh(logits / cap)
        weights = (logits + (0 if self.bias is None else self.bias)).exp() * self.valid[:, None, None]
        sinks = 0 if self.terms["sink_logits"] is None else self.terms["sink_logits"].double().exp()
        return (weights / (weights.sum(-1, keepdim=True) + sinks)).nan_to_num() @ values

    def advance(self, row, event):
        """True if the row continues its last step."""
        end = self.ends[row]
        had_positions = bool(self.valid[row].any())
        if event == "crop":
            self.valid[row, max(end - 2, 0) :] = False
            self.ends[row] = max(end - 2, 0)
        elif event != "repeat":
            self.ends[row] += 2 if event == "turn" else 1
            self.valid[row, end : self.ends[row]] = True
        if event == "swap":
            self.keys[row] = random(*self.keys.shape[1:])
        return event == "token" and had_positions and bool(self.valid[row, end - 1])


def random_options(draw):
    return {
        **{name: draw.randint(*span) for name, span in (("sink", (0, 3)), ("recent", (1, 8)), ("selected", (0, 20)))},
        "max_interval": draw.randint(2, 6),
        "min_interval": draw.randint(1, 2),
        "trigger": draw.choice(["sentence_start", "boundary", "interval"]),
        "preset": "paper",
        "layout": draw.choice(["indexed", "packed"]),
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_kernels_match_their_references_through_any_history(seed):
    torch.manual_seed(seed)
    draw = chance.Random(seed)
    layer, options = Layer(draw, seed), random_options(draw)
    rigs = [Rig(flavour, layers=1 + (options["layout"] == "packed"), **options) for flavour in ("triton", "reference")]
    continues = [False] * layer.rows
    for step in range(5):
        query = layer.query()
        tokens = torch.tensor(draw.choices([BOUNDARY, 99], k=layer.rows), device=DEVICE)
        outputs = [rig.step(query, *layer.inputs(), tokens, **layer.terms) for rig in rigs]
        torch.testing.assert_close(*outputs, rtol=0, atol=3e-5)
        assert_same_selection(*rigs)
        assert (rigs[0].adapter.buffers.batch.is_new == 0).tolist() == continues
        events = ["token"] * 4 + ["crop", "turn", "swap", "repeat"] * bool(step)
        continues = [layer.advance(row, draw.choice(events)) for row in range(layer.rows)]


@pytest.mark.parametrize("seed", range(40))
def test_the_schedule_keeps_its_promises_through_any_history(seed):
    torch.manual_seed(seed)
    draw = chance.Random(seed)
    layer, options = Layer(draw, seed), random_options(draw)
    rig = Rig("triton" if DEVICE.type == "cuda" else "reference", **options)
    continues, ages = [False] * layer.rows, torch.zeros(layer.rows, device=DEVICE)
    budget = options["sink"] + options["selected"] + options["recent"]
    for _ in range(8):
        query = layer.query()
        error = (rig.step(query, *layer.inputs(), **layer.terms) - layer.dense(query)).abs()
        is_dense = error.view(layer.rows, -1).amax(-1) < 3e-5
        slow = rig.selects != 0
        has_positions = layer.valid.any(1)
        ages = (ages + 1) * ~slow
        ages[~has_positions] = rig.state._slots.age[~has_positions].float()
        assert error.isfinite().all() and is_dense[slow].all() and is_dense[layer.valid.sum(1) <= budget].all()
        assert (
            slow[has_positions & ~torch.tensor(continues, device=DEVICE)].all() and ages.max() < options["max_interval"]
        )
        assert torch.equal(ages, rig.state._slots.age.float())
        events = ["token"] * 6 + ["crop", "turn", "swap", "repeat"]
        continues = [layer.advance(row, draw.choice(events)) for row in range(layer.rows)]


@pytest.mark.parametrize("flavour", ["reference", "triton"])
@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_query_head_that_may_see_nothing_gets_zeros_and_spoils_no_other(flavour, preset):
    keys, query, bias = random(1, 1, 200, 16), random(1, 2, 1, 16), random(1, 2, 1, 200)
    bias[:, 0] = -torch.inf
    rig = Rig(flavour, layers=1, preset=preset, sink=1, recent=4, selected=8)
    for length in (199, 200):
        output = rig.step(query, keys[:, :, :length], keys[:, :, :length], bias[..., :length])
        assert (output[:, 0] == 0).all() and output.isfinite().all() and output[:, 1].abs().sum() > 0


@pytest.mark.parametrize("flavour", ["reference", "triton"])
def test_a_float32_query_is_not_rounded_to_its_caches_dtype(flavour):
    keys, query = random(1, 1, 60, 16, dtype=torch.float16), 3 * random(1, 2, 1, 16)
    expected = (query @ keys.float().mT / 4).softmax(-1) @ keys.float()
    torch.testing.assert_close(Rig(flavour, layers=1).step(query, keys, keys, None), expected, rtol=0, atol=2e-5)
