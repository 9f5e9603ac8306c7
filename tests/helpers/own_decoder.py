"""A tiny decoder in plain PyTorch, whose way of caching and of attending each test chooses."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from decoding import BOUNDARIES, PROMPT, SMALL, VOCABULARY, assert_close, assert_differs, random_tokens, sfi_options
from kernel_rig import DEVICE
from naive.following import watched
from naive.paper import NaiveSFI
from torch import nn

ROWS, HEADS, GROUP, SIZE, LAYERS, CAPACITY, STEPS = 2, 2, 3, 16, 2, 288, 8
SCALE = SIZE**-0.5


@dataclass
class Step:
    position: torch.Tensor  # [1]
    index: int | None  # the same as a number, for those that ask for it
    cache: object
    valid: torch.Tensor  # [1, 1, 1, CAPACITY]


class Layer(nn.Module):
    def __init__(self, number, attend, heads, value_size):
        super().__init__()
        self.layer_idx, self.attend, self.heads = number, attend, heads
        self.sizes = [HEADS * GROUP * SIZE, heads * SIZE, heads * value_size]
        self.inward, self.outward = nn.Linear(32, sum(self.sizes)), nn.Linear(HEADS * GROUP * value_size, 32)
        self.sinks = nn.Parameter(torch.randn(HEADS * GROUP) + 3)
        self.register_buffer("keys", torch.zeros(ROWS, heads, CAPACITY, SIZE))
        self.register_buffer("values", torch.zeros(ROWS, heads, CAPACITY, value_size))

    def project(self, hidden):
        """Q, K and V, each [B, heads, tokens, size]."""
        parts = (3 * self.inward(hidden)).split(self.sizes, -1)
        counts = (HEADS * GROUP, self.heads, self.heads)
        return [part.unflatten(-1, (count, -1)).transpose(1, 2) for part, count in zip(parts, counts, strict=True)]

    def forward(self, hidden, step):
        return hidden + self.outward(self.attend(self, *self.project(hidden), step).reshape(len(hidden), 1, -1))


class Decoder(nn.Module):
    """`attend(layer, q, k, v, step)` caches k and v. It returns B * H * G * size values, in that order."""

    def __init__(self, attend, heads=HEADS, value_size=SIZE):
        super().__init__()
        torch.manual_seed(1)
        self.tokens, self.positions = nn.Embedding(VOCABULARY, 32), nn.Embedding(CAPACITY, 32)
        self.layers = nn.ModuleList(Layer(number, attend, heads, value_size) for number in range(LAYERS))
        self.head = nn.Linear(32, VOCABULARY)
        self.to(DEVICE)

    def prefill(self, ids):
        """Fills each layer's own buffers. Its K and V need not be those of attention, only the same in every run."""
        hidden = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        for layer in self.layers:
            _, layer.keys[:, :, : ids.shape[1]], layer.values[:, :, : ids.shape[1]] = layer.project(hidden)

    def forward(self, ids, position, index, cache):
        valid = torch.arange(CAPACITY, device=ids.device) <= position
        step = Step(position, index, cache, valid[None, None, None])
        hidden = self.tokens(ids) + self.positions(position)
        for layer in self.layers:
            hidden = layer(hidden, step)
        return self.head(hidden[:, 0])


def written(layer, k, v, step):
    layer.keys[:, :, step.position], layer.values[:, :, step.position] = k, v
    return layer.keys, layer.values


def repeated(cache):
    return cache.repeat_interleave(HEADS * GROUP // cache.shape[1], 1)


def run(model, tokens, step_model, make_cache=lambda model: None, uses_index=False):
    model.prefill(tokens[:, :PROMPT])
    cache, logits = make_cache(model), []
    for index in range(PROMPT, tokens.shape[1]):
        ids = tokens[:, index : index + 1].clone(memory_format=torch.contiguous_format)
        logits.append(step_model(ids, torch.tensor([index], device=DEVICE), index if uses_index else None, cache))
    return torch.stack(logits, 1)


def run_naive(naive, tokens, terms=lambda layer, step: {}, sizes=None):
    """`terms` gives the keywords with which the naive reading computes the same attention."""

    def attend(layer, q, k, v, step):
        valid = step.valid.expand(ROWS, -1, -1, -1)
        return naive.attend(layer, q, *written(layer, k, v, step), valid, **terms(layer, step))[0]

    def step_model(ids, *others):
        naive.fed.append(ids[:, 0])
        return model(ids, *others)

    model = Decoder(attend, **sizes or {})
    return run(model, tokens, step_model)


def check_follows_the_method(attend, terms=lambda layer, step: {}, sizes=None, compile=None, options=SMALL, **caching):
    tokens, sizes = random_tokens(ROWS, PROMPT + STEPS), sizes or {}
    tokens[0, PROMPT + 2] = BOUNDARIES[0]
    model = Decoder(attend, **sizes)
    dense = run(model, tokens, model, **caching)
    assert_close(dense, run_naive(NaiveSFI((), recent=CAPACITY), tokens, terms, sizes))

    model = Decoder(attend, **sizes)
    with watched(options) as ours:
        compiled = (compile or torch.compile)(model, backend="sfi", options=sfi_options(**options))
        logits = run(model, tokens, compiled, **caching)
    assert (ours.report.rewritten, ours.report.skipped, ours.report.steps) == (LAYERS, {}, STEPS)
    assert_close(logits, run_naive(naive := ours.reading(), tokens, terms, sizes))
    assert_differs(logits, dense)
    ours.assert_counted(naive)


def sdpa(q, keys, values, mask=None):
    return F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)


def buffers_by_index(layer, q, k, v, step):
    return sdpa(q, *written(layer, k, v, step), step.valid)
