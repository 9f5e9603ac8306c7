"""Drives one set of kernels on raw tensors, with no graph in between."""

import torch

from sfi_compile.adapter.cache_state import CacheState
from sfi_compile.config import Config
from sfi_compile.kernels import load_kernels
from sfi_compile.runtime import boundaries

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# Triton's interpreter has no bfloat16.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE.type == "cuda")
BOUNDARY = 7


class Rig:
    """The adapter's state, whose layers all see the same tensors."""

    def __init__(self, flavour, layers=2, **options):
        self.layers = layers
        self.counters = torch.zeros(6, dtype=torch.int64, device=DEVICE)
        config = Config(**options)
        table = boundaries.table_from_ids((BOUNDARY,), DEVICE) if config.watches_tokens else None
        self.adapter = CacheState(config, layers, table, self.counters)
        self.adapter.kernels = load_kernels(flavour)

    @property
    def state(self):
        return self.adapter.buffers.state

    @property
    def scratch(self):
        return self.state.step.scratch

    @property
    def selects(self):
        return self.state.step.selects

    def open(self, query, keys, mask, tokens=None, value_size=None):
        is_first = not hasattr(self.adapter, "buffers")
        self.adapter.trigger(query, mask, tokens, keys, value_size or keys.shape[3])
        if is_first:
            poison_scratch(self.state)

    def step(self, query, keys, values, mask, tokens=None, **logit_terms):
        self.open(query, keys, mask, tokens, values.shape[3])
        bias = mask if mask is not None and mask.is_floating_point() else None
        for layer in range(self.layers):
            output = self.adapter.attend(layer, query, keys, values, None, bias, **logit_terms)
        self.adapter.join([keys], [values])
        return output


def poison_scratch(state):
    """To expose stray reads."""
    for tensor in state.scratch:
        if tensor.is_floating_point():
            tensor.fill_(torch.nan)


def random(*shape, dtype=torch.float32):
    return torch.randn(*shape).to(DEVICE, dtype)


def row_masks(length, end):
    """[3, 1, 1, length], valid before `end`: a whole row, a left-padded one, and one with holes."""
    valid = (torch.arange(length, device=DEVICE) < end).repeat(3, 1)
    valid[1, :11] = False
    valid[2, :2] = valid[2, 20:27] = valid[2, 33] = False
    return valid[:, None, None]


def dense_float64(query, keys, values, mask):
    keys, values = keys.double().nan_to_num(), values.double().nan_to_num()
    if mask is not None and mask.is_floating_point():
        mask = mask.double()
    return torch.nn.functional.scaled_dot_product_attention(query.double(), keys, values, mask, enable_gqa=True)


def assert_same_state(ours, theirs):
    for name in ("slow", "selects", "offsets", "reads"):
        assert torch.equal(getattr(ours.step, name), getattr(theirs.step, name)), name
    for mine, references in zip(ours.lasting, theirs.lasting, strict=True):
        torch.testing.assert_close(mine, references, rtol=0, atol=1e-5)


def assert_same_selection(rig, reference):
    assert_same_state(rig.state, reference.state)
    assert rig.adapter.buffers.trail.restarts.tolist() == reference.adapter.buffers.trail.restarts.tolist()
    assert rig.counters.tolist() == reference.counters.tolist()
