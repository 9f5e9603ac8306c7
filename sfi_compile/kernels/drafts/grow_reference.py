import torch
from torch import Tensor

from sfi_compile.kernels.drafts import DOUBT, GROUPS, TRUST, Memory, Trees
from sfi_compile.kernels.drafts.recycle_reference import slot_of, unpacked


def grow(
    memory: Memory, matches: Tensor, roots: Tensor, chains: Tensor, rooms: Tensor, width: int, branches: bool
) -> Trees:
    """Each row's tree, of at most `width` nodes, and at most its `rooms`. Without `branches` it is a chain.

    Its root is the token at which its length in `roots` ends, and so many `chains` follow that in the text. It goes on
    from the last of those, where its look-up's `matches` start, by whichever candidate is the likeliest to stand.
    """
    rows, nodes = (torch.arange(count, device=roots.device) for count in (len(roots), width))
    rooms = rooms.clamp(1, width).where(roots > 0, 1)
    last = chains.minimum(rooms - 1).long()
    depths = nodes * (nodes <= last[:, None])
    places = roots[:, None] - 1 + depths
    tokens, previous = (memory.text.gather(1, each.clamp(min=0)) * (each >= 0) for each in (places, places - 1))
    parents, ancestors = (depths - 1).clamp(min=0), (2 << depths) - 1

    sources, matched, followed, tips = matches & 0xFFFFFFFF, matches >> 32, torch.zeros_like(last), last
    periods, reach = (roots + last - sources).clamp(min=1), torch.ones_like(last, dtype=torch.float32)
    frontier, goes_on = last.new_zeros(len(rows), width, GROUPS), last + 1 < rooms
    while goes_on.any():
        proposed = memory.text[rows, sources + followed % periods]
        own = (matched + followed) * ((tips == last) & (matched > 0))
        children, chances = _children(memory, previous[rows, last], tokens[rows, last], proposed, own)
        frontier *= branches
        frontier[rows, last] = (chances * reach[:, None]).view(torch.int32).long() << 32 | children << 8 | last[:, None]
        best, place = frontier.flatten(1).max(1)
        frontier.flatten(1)[rows, place] = 0
        goes_on &= best >> 32 > 0
        reach, token, parent = (best >> 32).int().view(torch.float32), best >> 8 & 0xFFFFFF, best & 0xFF
        last, follows = last + goes_on, (parent == tips) & (token == proposed)
        tips, followed = last.where(follows, tips), followed + follows
        new = token, tokens[rows, parent], parent, depths[rows, parent] + 1, ancestors[rows, parent] | 1 << last
        for by_node, value in zip((tokens, previous, parents, depths, ancestors), new, strict=True):
            by_node[rows, last] = value.where(goes_on, by_node[rows, last])
        goes_on &= last + 1 < rooms
    return Trees(tokens, previous, parents, depths, ancestors, (last + 1).int(), ((roots + last) * (roots > 0)).int())


def _children(
    memory: Memory, previous: Tensor, token: Tensor, proposed: Tensor, matched: Tensor
) -> tuple[Tensor, Tensor]:
    """The look-up takes its chance first, and then each context takes its share of the rest, from the longest on."""
    rows, groups = (torch.arange(count, device=token.device) for count in (len(token), GROUPS))
    matched = matched.float()[:, None]
    looked_up = matched * matched / (matched * matched + DOUBT[0] * matched + DOUBT[1])
    chances = looked_up * (groups == proposed[:, None] % GROUPS)
    places = proposed[:, None] // GROUPS
    share = 1 - looked_up
    for length in reversed(range(len(TRUST))):
        slot, context = slot_of(length, previous, token)
        own, own_places = unpacked(memory.likely[rows, slot])
        weight = share * TRUST[length] * (memory.contexts[rows, slot] == context)[:, None]
        own, share, is_same = own * weight, share - weight, own_places == places
        places, chances = own_places.where(own > chances, places), (chances + own).where(is_same, chances.maximum(own))
    return places * GROUPS + groups, chances
