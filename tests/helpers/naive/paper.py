"""The paper's method in docs/method.md, read as literally as possible. It shares no code with the package.

It plugs into transformers as an attention function, and works on one row and one head at a time, in float64.
Logits have one more column than there are positions: the sink logit, or -inf.
"""

import math
from dataclasses import dataclass, field

import torch


@dataclass
class Head:
    age: int = 0
    kept: set = field(default_factory=set)  # sink and selected
    recent_from: int | None = None  # None until there is a selection


@dataclass
class NaiveSFI:
    boundary_ids: tuple
    sink: int = 4
    recent: int = 256
    selected: int = 2048
    max_interval: int = 32
    min_interval: int = 4
    trigger: str = "boundary"
    selector: object = "paper"  # or its settings, or a function of the slow heads' logits and keys

    def __post_init__(self):
        self.heads = {}
        self.held = []  # by each head's last selection, for each of its query heads
        self.fed = []
        self.head_steps = self.slow_head_steps = self.read = self.dense_read = 0

    def fires(self, row):
        boundary = [int(tokens[row]) in self.boundary_ids for tokens in self.fed[-2:]]
        return {"boundary": boundary[-1], "sentence_start": boundary == [True, False], "interval": False}[self.trigger]

    def attend(self, module, query, key, value, mask, **terms):
        batch, kv_heads, length, _ = key.shape
        logits = logits_of(query, key, **terms)
        output = logits.new_zeros(*logits.shape[:3], value.shape[3])
        for row in range(batch):
            valid = valid_positions(mask, row, length)
            heads = [self.heads.setdefault((module.layer_idx, row, head), Head()) for head in range(kv_heads)]
            slow = []
            for index, head in enumerate(heads):
                positions = self.positions_to_read(head, logits[row, index], valid, self.fires(row))
                if positions is None:
                    slow.append(index)
                    positions = valid
                self.read += len(positions)
                output[row, index] = softmax(logits[row, index], positions) @ value[row, index, positions].double()
            self.refresh([heads[index] for index in slow], logits[row, slow], key[row, slow].double(), valid)
        return output.view(batch, 1, -1, value.shape[3]).to(query.dtype), None

    def positions_to_read(self, head, logits, valid, fired):
        """The subset of a fast step, or None for a slow one."""
        head.age += 1
        self.head_steps += 1
        self.dense_read += len(valid)
        if head.recent_from is None:
            return None
        ranks = [rank for rank, position in enumerate(valid) if position in head.kept or position >= head.recent_from]
        self.held.append(softmax(logits, valid)[:, ranks].sum(-1))
        if head.age >= self.max_interval or (fired and head.age >= self.min_interval):
            return None
        return [valid[rank] for rank in ranks]

    def refresh(self, heads, logits, keys, valid):
        sink, candidates, recent = valid[: self.sink], valid[self.sink : -self.recent], valid[-self.recent :]
        scores = [[] for _ in heads]
        if candidates and heads:
            if callable(self.selector):
                scores = self.selector(logits[..., valid], keys[:, valid])[:, self.sink : -self.recent].tolist()
            else:
                settings = getattr(self.selector, "lambda_clip", 0.02), getattr(self.selector, "alpha_cross", 0.35)
                scores = paper_scores(logits[..., candidates], keys[:, candidates], *settings)
        for head, head_scores in zip(heads, scores, strict=True):
            ranked = sorted(zip(head_scores, candidates, strict=True), reverse=True)
            head.age, head.recent_from = 0, recent[0]
            head.kept = {*sink, *(position for _, position in ranked[: self.selected])}
            self.slow_head_steps += 1


def logits_of(query, key, scaling=None, softcap=None, s_aux=None, bias=None, **_):
    """[rows, heads, G, positions + 1]"""
    batch, kv_heads, _, size = key.shape
    logits = query[:, :, 0].double().view(batch, kv_heads, -1, size) @ key.double().mT
    logits = logits * (size**-0.5 if scaling is None else scaling)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    if bias is not None:
        logits = logits + bias.reshape(logits.shape)
    sinks = logits.new_full([query.shape[1]], -math.inf) if s_aux is None else s_aux
    return torch.cat([logits, sinks.view(kv_heads, -1, 1).expand(batch, -1, -1, -1)], -1)


def valid_positions(mask, row, length):
    return list(range(length)) if mask is None else mask[row, 0, 0, :length].nonzero()[:, 0].tolist()


def softmax(logits, positions):
    return logits[:, [*positions, -1]].softmax(-1)[:, :-1]


def paper_scores(logits, keys, lambda_clip, alpha_cross):
    """`logits` is [slow heads, G, candidates]."""
    count, beta, per_head = logits.shape[-1], -math.log(0.6) / 0.9, []
    u = torch.linspace(0, 1, count, dtype=torch.float64, device=logits.device)
    for head_logits, head_keys in zip(logits, keys, strict=True):
        f = head_logits.softmax(-1).sqrt().mean(0) ** 2
        f = f / f.sum()
        r = head_keys.norm(dim=-1) ** -0.5 * (torch.exp(-beta * u**1.8) * (1 - u).clamp(min=1e-12) ** 0.4) ** 0.7
        r = r / r.sum()
        mix = ((f @ f - f @ r) / ((f - r) @ (f - r)).clamp(min=1e-12)).clamp(0, lambda_clip)
        z = ((1 - mix) * f + mix * r).log().tolist()
        per_head.append([z[j] - 0.5 * (max(z[max(j - 16, 0) : j + 17]) - z[j]) for j in range(count)])
    z = torch.tensor(per_head, dtype=torch.float64)
    return (z + alpha_cross * (z / 2).softmax(0).log()).tolist()
