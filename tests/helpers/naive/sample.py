"""The sketch and the sample of docs/method.md, read as literally as possible, for one head at a time in float64.

A chance that differs in its last digit can move a draw. So chances are computed here, but draws are the package's.
"""

import math
from collections import deque

import torch
import torch.nn.functional as F
from generating import run_uncaptured

from naive.paper import logits_of, valid_positions
from sfi_compile.runtime.methods.sampled import Sampled


def record_draws(monkeypatch):
    """For each call of a layer: which rows drew, then the draws and their -ln p as [rows, heads, places]."""
    run_uncaptured(monkeypatch)  # a replay would record nothing
    draws, attend = [], Sampled.attend

    def recording(state, layer, attention, *others, **named):
        output = attend(state, layer, attention, *others, **named)
        scratch, rows = state.step.scratch, len(state.step.selects)
        drawn = (each[:rows, :, : state.budget.selected].clone() for each in (scratch.drawn, scratch.log_weights))
        draws.append((state.step.selects != 0, *drawn))
        return output

    monkeypatch.setattr(Sampled, "attend", recording)
    return draws


class NaiveSample:
    """Attention over sink, recent and recorded draws. It plugs in wherever `NaiveSFI` does."""

    def __init__(self, draws, sink, recent, selected):
        self.draws, self.sink, self.recent, self.fed = deque(draws), sink, max(recent, 128), []
        self.most_read_whole = sink + self.recent + selected + min(2 * selected, 4096)

    def attend(self, module, query, key, value, mask, **terms):
        drew, logical, log_weights = (each.to(key.device) for each in self.draws.popleft())
        logits = logits_of(query, key, **terms)
        counts = torch.zeros_like(logits[:, :, 0])  # how many positions each one stands for
        counts[..., -1] = 1
        for row in range(len(key)):
            valid = torch.tensor(valid_positions(mask, row, key.shape[2]), device=key.device)
            counts[row, :, valid] = 1
            is_long = len(valid) > self.most_read_whole
            if not drew[row]:
                assert not is_long or len(self.fed) == 1, "only in its first step may a long row lack a sketch"
                continue
            assert is_long, "a short row must read everything"
            counts[row, :, valid[self.sink : -self.recent]] = 0
            for head in range(key.shape[1]):
                is_drawn = log_weights[row, head].exp() > 0
                drawn = logical[row, head, is_drawn]
                assert ((self.sink <= drawn) & (drawn < len(valid) - self.recent)).all(), "only candidates are drawn"
                counts[row, head, valid[drawn]] = log_weights[row, head, is_drawn].double().exp()
        weights = (logits + counts.log()[:, :, None]).softmax(-1)[..., :-1]
        return (weights @ value.double()).view(len(key), 1, -1, value.shape[3]).to(query.dtype), None


def estimated_products(queries, keys, rotation):
    """[G, positions] for all whole blocks. `rotation` is R."""
    queries, keys = (F.pad(each, (0, len(rotation) - each.shape[1])) for each in (queries, keys))
    unit = rms(queries) / 32
    rotated = (queries @ rotation / unit).round().clamp(-127, 127) * unit
    centre, products = keys[:128].mean(0), []
    for block in keys[: len(keys) // 128 * 128].split(128):
        x = (block - centre) @ rotation
        c = (x / (0.996 * rms(x))).floor().clamp(-2, 1) + 0.5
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
