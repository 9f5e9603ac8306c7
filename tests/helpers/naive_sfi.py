"""docs/method.md, read as literally as possible. It shares no code with the package.

It plugs into transformers as an attention function, and works on one row and one head at a time, in float64.
Logits have one more column than there are positions: the sink logit, or -inf.
"""

import math
from dataclasses import dataclass, field

import torch


@dataclass
class Head:
    age: int = 0
    sink: list = field(default_factory=list)
    selected: list = field(default_factory=list)
    recent_from: int | None = None  # None until there is a selection
    far: torch.Tensor | None = None
    anchor: torch.Tensor | None = None
    usual_drift: torch.Tensor | float = 0.0
    miss: torch.Tensor | float = 0.12**2
    refreshes: int = 0


@dataclass
class NaiveSFI:
    boundary_ids: tuple
    sink: int = 4
    recent: int = 256
    selected: int = 2048
    max_interval: int | None = None
    min_interval: int = 4
    trigger: str = "sentence_start"
    guard: str | float | None = "drift"
    drift_limit: float = 0.15
    selector: str = "lookahead"
    lambda_clip: float = 0.02

    def __post_init__(self):
        self.max_interval = self.max_interval or (64 if self.guard == "drift" else 32)
        self.heads = {}
        self.held = []  # by each head's last selection, for each of its query heads
        self.fed = []
        self.head_steps = self.slow_head_steps = self.guard_trips = self.sat_out = self.read = self.dense_read = 0

    def fires(self, row):
        boundary = [int(tokens[row]) in self.boundary_ids for tokens in self.fed[-2:]]
        return {"boundary": boundary[-1], "sentence_start": boundary == [True, False], "interval": False}[self.trigger]

    def attend(self, module, query, key, value, mask, scaling=None, softcap=None, s_aux=None, bias=None, **_):
        batch, kv_heads, length, size = key.shape
        scaling = size**-0.5 if scaling is None else scaling
        groups = query[:, :, 0].double().view(batch, kv_heads, -1, size)
        output = groups.new_zeros(*groups.shape[:3], value.shape[3])
        sinks = (groups.new_full([query.shape[1]], -math.inf) if s_aux is None else s_aux).view(kv_heads, -1, 1)
        for row in range(batch):
            valid = [position for position in range(length) if mask is None or mask[row, 0, 0, position]]
            logits = groups[row] @ key[row].double().mT * scaling
            if softcap is not None:
                logits = softcap * torch.tanh(logits / softcap)
            if bias is not None:
                logits = logits + bias[row].view(logits.shape)
            logits = torch.cat([logits, sinks], -1)
            heads = [self.heads.setdefault((module.layer_idx, row, head), Head()) for head in range(kv_heads)]
            slow = []
            for index, head in enumerate(heads):
                positions = self.positions_to_read(head, groups[row, index], logits[index], valid, self.fires(row))
                if positions is None:
                    slow.append(index)
                    positions, head.anchor = valid, groups[row, index]
                output[row, index] = softmax(logits[index], positions) @ value[row, index, positions].double()
            self.refresh([heads[index] for index in slow], logits[slow], key[row, slow].double(), valid)
        return output.view(batch, 1, -1, value.shape[3]).to(query.dtype), None

    def positions_to_read(self, head, query, logits, valid, fired):
        """The subset of a fast step, or None for a slow one."""
        head.age += 1
        self.head_steps += 1
        self.dense_read += len(valid)
        if head.recent_from is None:
            return None
        positions, far = subset_and_far(head, logits, valid)
        self.held.append(softmax(logits, valid)[:, [valid.index(p) for p in positions]].sum(-1))
        drift = (query - head.anchor).square().sum(-1) / (query.square() + head.anchor.square()).sum(-1)
        head.usual_drift = head.usual_drift + (drift - head.usual_drift) / min(len(self.fed) - 1, 64)

        if head.age >= self.max_interval:
            return None
        if fired and head.age >= self.min_interval:
            if self.guard != "drift" or torch.as_tensor(head.miss).mean() >= 0.05**2:
                return None
            self.sat_out += 1
        if self.guard == "drift":
            ratio = drift / head.usual_drift.clamp(min=1e-12)
            tripped = positions != valid and (head.miss * ratio**6).mean().sqrt() > self.drift_limit
        else:
            tripped = self.guard is not None and (far - head.far).abs().max() > self.guard
        self.guard_trips += bool(tripped)
        if not (tripped and self.guard == "drift"):
            self.read += len(positions)
        return None if tripped else positions

    def refresh(self, heads, logits, keys, valid):
        sink, recent = valid[: self.sink], valid[-self.recent :]
        candidates = [position for position in valid if position not in sink and position not in recent]
        scores = [[] for _ in heads]
        if candidates and heads:
            if callable(self.selector):
                scores = self.selector(logits[..., valid], keys[:, valid])[:, [valid.index(p) for p in candidates]]
            elif self.selector == "paper":
                scores = paper_scores(logits[..., candidates], keys[:, candidates], self.lambda_clip)
            else:
                scores = [lookahead_scores(each, valid, candidates) for each in logits]
        for head, head_logits, head_scores in zip(heads, logits, scores, strict=True):
            if head.recent_from is not None:
                read = set(subset_and_far(head, head_logits, valid)[0])
                unread = [rank for rank, position in enumerate(valid) if position not in read]
                if unread:
                    missed = softmax(head_logits, valid)[:, unread].square().sum(-1)
                    head.refreshes += 1
                    head.miss = head.miss + (missed - head.miss) / min(head.refreshes + 0.5, 32)
            ranked = sorted(zip(head_scores, candidates, strict=True), reverse=True)
            head.age, head.sink, head.recent_from = 0, sink, recent[0]
            head.selected = sorted(position for _, position in ranked[: self.selected])
            head.far = subset_and_far(head, head_logits, valid)[1]
            self.slow_head_steps += 1
            self.read += len(valid)


def softmax(logits, positions):
    return logits[:, [*positions, -1]].softmax(-1)[:, :-1]


def subset_and_far(head, logits, valid):
    positions = [p for p in valid if p in head.sink or p in head.selected or p >= head.recent_from]
    weights = softmax(logits, positions)
    return positions, weights[:, [index for index, p in enumerate(positions) if p in head.selected]].sum(-1)


def lookahead_scores(logits, valid, candidates):
    mass = dict(zip(valid, softmax(logits, valid).sum(0).log().tolist(), strict=True))
    m = [mass[position] for position in candidates]
    z = [max(m[j], max(m[i] - 5 - 0.12 * (j - i) for i in range(j + 1))) for j in range(len(m))]
    return [z[j] - 0.25 * math.log(len(valid) - 1 - valid.index(candidates[j])) for j in range(len(m))]


def paper_scores(logits, keys, lambda_clip):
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
    return (z + 0.35 * (z / 2).softmax(0).log()).tolist()
