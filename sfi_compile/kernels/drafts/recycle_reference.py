import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels.drafts import FADE, GROUPS, HASH, SLOTS, Memory, Trees


def slot_of(length: int, previous: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
    """The slot of the context of that length, and the context itself."""
    previous, token = previous * (length > 1), token * (length > 0)
    return max((length - 1) * SLOTS + 1, 0) + (previous * HASH + token) % SLOTS, previous << 32 | token


def unpacked(likely: Tensor) -> tuple[Tensor, Tensor]:
    """The chances, and the tokens' places in their groups."""
    return (likely & -0x10000).view(torch.float32), likely & 0xFFFF


def _packed(chances: Tensor, places: Tensor) -> Tensor:
    return chances.view(torch.int32) & -0x10000 | places.int()


def recycle(memory: Memory, trees: Trees, logits: Tensor, vocabulary: int) -> None:
    """Adds each node's `logits` [B, W, V], of the first so many tokens, to the means after its contexts.

    Nodes count as if they came one after another. A group keeps the token that has its heaviest single term.
    """
    logits = logits[..., :vocabulary].float()
    logits = F.pad(logits, (0, -logits.shape[2] % GROUPS), value=-torch.inf).unflatten(2, (-1, GROUPS))
    tops, places = unpacked(logits.view(torch.int32))[0].flip(2).max(2)
    chances, places = unpacked(_packed(tops.softmax(2).nan_to_num(0), logits.shape[2] - 1 - places))
    places = places * (chances > 0)

    nodes = torch.arange(trees.tokens.shape[1], device=logits.device)
    is_real = (nodes < trees.sizes[:, None]) & (trees.lengths[:, None] > 0)
    for length, fade in enumerate(FADE):
        slots, contexts = slot_of(length, trees.previous, trees.tokens)
        is_followed = ((slots[:, None] == slots[..., None]) & is_real[:, None]).triu(1).any(2)
        rows, lasts = (is_real & ~is_followed).nonzero(as_tuple=True)
        entries, context = (rows, slots[rows, lasts]), contexts[rows, lasts]
        is_own = is_real[rows] & (contexts[rows] == context[:, None])
        count = is_own.sum(1, keepdim=True)
        old_weight = (memory.weights[entries] * (memory.contexts[entries] == context))[:, None] * fade**count
        weights = torch.cat([old_weight, is_own * fade ** (count - is_own.cumsum(1))], 1)
        old, old_places = unpacked(memory.likely[entries][:, None])
        terms = torch.cat([old, chances[rows]], 1) * weights[..., None]
        own_places = torch.cat([old_places, places[rows] * is_own[..., None]], 1)
        best, total = _packed(terms, own_places).amax(1) & 0xFFFF, weights.sum(1)
        memory.likely[entries] = _packed((terms * (own_places == best[:, None])).sum(1) / total[:, None], best)
        memory.weights[entries], memory.contexts[entries] = total, context
