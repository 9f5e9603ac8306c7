"""Drives one set of kernels on raw tensors, with no graph in between."""

import torch

from sfi_compile.config import Config
from sfi_compile.kernels import load_kernels
from sfi_compile.runtime import boundaries
from sfi_compile.runtime.state import CacheState

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# Triton's interpreter has no bfloat16.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE.type == "cuda")
BOUNDARY = 7


class Rig:
    """A state whose layers all see the same tensors. Its scratch starts out as NaN, to expose stray reads."""

    def __init__(self, flavour, layers=2, **options):
        self.layers = layers
        self.counters = torch.zeros(5, dtype=torch.int64, device=DEVICE)
        table = boundaries.table_from_ids((BOUNDARY,), DEVICE)
        self.state = CacheState(Config(**options), layers, table, self.counters)
        self.state.kernels = load_kernels(flavour)

    @property
    def buffers(self):
        return self.state.buffers

    def open(self, query, keys, mask, tokens=None, value_size=None):
        is_first = not hasattr(self.state, "buffers")
        self.state.trigger(query, keys, mask, tokens, keys, value_size)
        if is_first:
            for scratch in filter(None, (self.buffers.partials, self.buffers.ranking, *self.buffers.evidence)):
                for tensor in vars(scratch).values():
                    if tensor is not None and tensor.is_floating_point():
                        tensor.fill_(torch.nan)

    def step(self, query, keys, values, mask, tokens=None, **logit_terms):
        self.open(query, keys, mask, tokens, values.shape[3])
        bias = mask if mask is not None and mask.is_floating_point() else None
        for layer in range(self.layers):
            output = self.state.attend(layer, query, keys, values, bias, None, **logit_terms)
            self.state.select(layer, keys, values)
        self.state.join(keys)
        return output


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


def assert_same_selection(rig, twin):
    ours, theirs = rig.buffers.heads, twin.buffers.heads
    for name in ("slow", "age", "recent_start", "kept", "packed_keys", "packed_values"):
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), rtol=0, atol=0, msg=name)
    for name in ("far", "anchor", "usual_drift", "miss", "miss_count"):
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), rtol=0, atol=1e-5, msg=name)
    assert rig.buffers.rows.restarts.tolist() == twin.buffers.rows.restarts.tolist()
    assert rig.counters.tolist() == twin.counters.tolist()
