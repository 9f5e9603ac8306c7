"""The sketch and the sample of docs/method.md, read as literally as possible, for one head at a time in float64.

A chance that differs in its last digit can move a draw. So chances are computed here, but draws are the package's.
"""

import math
from collections import deque

import torch
import torch.nn.functional as F
from generating import run_uncaptured

from sfi_compile.runtime.state import State


def record_draws(monkeypatch):
    """Each layer's ranks and their -ln p, as [rows, heads, places], in the order of the calls."""
    run_uncaptured(monkeypatch)  # a replay would record nothing
    draws, attend = deque(), State.attend

    def recording(state, layer, attention):
        output = attend(state, layer, attention)
        if state.policy.is_dense:
            return output
        heads, places = state.heads.layer(layer), slice(state.policy.sink, state.policy.most_kept)
        draws.append([each[state.step.batch.slots, :, places] for each in (heads.kept, heads.boosts)])
        return output

    monkeypatch.setattr(State, "attend", recording)
    return draws


class NaiveSample:
    """Stands in for `NaiveSFI` in `naive_weights`, where the model's own scores come as `bias`."""

    def __init__(self, draws, sink, recent):
        self.draws, self.sink, self.recent, self.fed = draws, sink, recent, []

    def attend(self, module, query, key, value, mask, s_aux, bias):
        ranks, boosts = self.draws.popleft()
        logits = bias.double().masked_fill(~mask, -math.inf).view(*key.shape[:2], -1, key.shape[2])
        for row in range(len(key) if len(self.fed) > 1 else 0):  # the first step reads everything
            valid = mask[row, 0, 0].nonzero()[:, 0]
            for head in range(key.shape[1]):
                weights = torch.ones_like(logits[row, head, 0])
                weights[valid[self.sink : -self.recent]] = 0
                weights.index_add_(0, valid[ranks[row, head]], boosts[row, head].double().exp())
                logits[row, head] += weights.log()
        logits = logits.view(bias.shape)
        sinks = torch.full_like(logits[..., :1], -math.inf if s_aux is None else 0)
        return torch.cat([logits, sinks], -1).softmax(-1)[..., :-1].to(bias.dtype), None


def estimated_products(queries, keys, rotation, bits):
    """[G, positions] for all whole blocks. `rotation` is R."""
    queries, keys = (F.pad(each, (0, len(rotation) - each.shape[1])) for each in (queries, keys))
    unit = rms(queries) / 32
    rotated = (queries @ rotation / unit).round().clamp(-127, 127) * unit
    centre, products = keys[:128].mean(0), []
    for block in keys[: len(keys) // 128 * 128].split(128):
        x = (block - centre) @ rotation
        c = (x / ({2: 0.996, 4: 0.335}[bits] * rms(x))).floor().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) + 0.5
        s = x.square().sum(1) / (c * x).sum(1)
        products.append(s * (rotated @ c.T) + (queries @ centre)[:, None])
        centre = block.mean(0)
    return torch.cat(products, 1)


def rms(lines):
    return lines.square().mean(1, keepdim=True).sqrt()


def chances(estimates, logits, sink_logits, sink, recent, selected, tolerance=0.0001):
    """Of each position. `estimates` and the exact `logits` are [G, positions], and `sink_logits` is [G]."""
    length = logits.shape[1]
    candidates = torch.arange(sink, length - recent, device=logits.device)
    anchors = [*range(min(sink, 4)), *range(length - 65 + min(sink, 4), length - 1)]
    denominators = logits[:, anchors].exp().sum(1) + sink_logits.exp()
    for run in candidates[torch.arange(192) * len(candidates) // 192].split(64):
        terms = logits[:, run].exp()
        denominators += terms.amax(1) + (terms.sum(1) - terms.amax(1)) * len(candidates) / 192
    w = (estimates.exp() / denominators[:, None]).amax(0) ** 0.8

    most_draws = 64 if length - recent <= 10240 else 96
    p, strata = torch.ones_like(logits[0]), max(math.ceil((length - recent) / 2048), math.ceil(selected / most_draws))
    for stratum in range(strata):
        members = candidates[candidates // 16 % strata == stratum]
        draws = len(range(stratum, selected, strata)) - 1 / 64
        f = draws / w[members].sum()
        for _ in range(2):
            is_certain = f * w[members] >= 1
            f = (draws - is_certain.sum()) / w[members][~is_certain].sum()
        p[members] = (min(f, tolerance**-0.8) * w[members]).clamp(max=1)
    return p
