"""The first and last kernel of a step: who goes slow, and what to remember for the next step."""

import torch
from torch import Tensor

from sfi_compile.kernels.buffers import PROBES, BoundaryTable, Heads, Policy, Rows, masked_from
from sfi_compile.kernels.drift import TRIGGER_MISS
from sfi_compile.kernels.ranks_torch import positions_of, valid_count


def open_step(
    mask: Tensor | None,
    length: int,
    deepest_keys: Tensor,
    token_ids: Tensor | None,
    boundaries: BoundaryTable | None,
    rows: Rows,
    heads: Heads,
    policy: Policy,
    counters: Tensor,
) -> None:
    """Find each row's valid positions, check that it continues the last step, and flag its slow heads.

    `mask` is [B, length], `token_ids` is [B], and `heads` holds all layers.
    """
    for row in range(len(rows.spans)):
        continues = _update_span(_valid_positions(mask, row, length, rows.spans.device), rows, row)
        if continues:
            probed = _probe(deepest_keys, rows, row, valid_count(rows, row) - 1)
            continues = torch.equal(probed, rows.probes[row])
        rows.closed[row] = 0
        rows.steps[row] = rows.steps[row] + 1 if continues else 0
        rows.restarts[row] = 0 if continues or not valid_count(rows, row) else rows.restarts[row] + 1

        fired = False
        if boundaries is not None and token_ids is not None:
            before = int(rows.boundary_state[row]) if continues else 0
            token = int(token_ids[row])
            token_class = int(boundaries.token_class[token]) if 0 <= token < len(boundaries.token_class) else 0
            after = int(boundaries.next_state[token_class, before])
            rows.boundary_state[row] = after
            fired = after % 2 == 1 if policy.fire_on_boundary else before % 2 == 1 and after % 2 == 0

        heads.age[:, row] += 1
        age = heads.age[:, row]
        triggered = fired & (age >= policy.min_interval)
        if policy.drift_limit is not None:
            triggered &= heads.miss[:, row].mean(-1) >= TRIGGER_MISS
        slow = (age >= policy.max_interval) | triggered | (not continues)
        heads.slow[:, row] = slow | (heads.forced[:, row] != 0)
        # A head that the far guard stops has already read its subset.
        if policy.far_limit is not None:
            counters[3] += _fast_reads(rows, heads, row, policy)


def close_step(deepest_keys: Tensor, rows: Rows, heads: Heads, policy: Policy, counters: Tensor) -> None:
    """Remember the probed keys, restart the slow heads' ages and recent positions, and count.

    `counters` holds steps, head-steps, slow head-steps, positions read, and positions that dense would read.
    A row with no valid position, such as one that has ended, counts for nothing.
    """
    counters[0] += rows.spans[:, 1].any()
    heads.age.masked_fill_(heads.slow != 0, 0)
    for row in range(len(rows.spans)):
        count = valid_count(rows, row)
        heads.recent_start[:, row].masked_fill_(heads.slow[:, row] != 0, max(count - policy.recent, 0))
        rows.closed[row] = 1
        if not count:
            continue
        rows.probes[row] = _probe(deepest_keys, rows, row, count)
        total, slow = heads.slow[:, row].numel(), int(heads.slow[:, row].sum())
        counters[1:5] += counters.new_tensor([total, slow, slow * count, total * count])
        if policy.far_limit is None:
            counters[3] += _fast_reads(rows, heads, row, policy)


def _fast_reads(rows: Rows, heads: Heads, row: int, policy: Policy) -> Tensor:
    recent_start = heads.recent_start[:, row][heads.slow[:, row] == 0]
    return (recent_start.clamp(max=policy.sink + policy.selected) + valid_count(rows, row) - recent_start).sum()


def _valid_positions(mask: Tensor | None, row: int, length: int, device: torch.device) -> Tensor:
    if mask is None:
        return torch.arange(length, device=device)
    valid = mask[row] if mask.dtype == torch.bool else mask[row] > masked_from(mask.dtype)
    return torch.nonzero(valid).flatten()


def _update_span(valid: Tensor, rows: Rows, row: int) -> bool:
    """Store the row's valid positions. True if they are those of the last step and the one after."""
    old_first, old_count, old_end = rows.spans[row].tolist()
    count = len(valid)
    first, end = (int(valid[0]), int(valid[-1]) + 1) if count else (0, 0)
    grew = bool(rows.closed[row]) and old_count > 0 and (first, count, end) == (old_first, old_count + 1, old_end + 1)
    if end - first != count:
        grew = grew and torch.equal(valid[:-1].int(), rows.positions[row, :old_count])
        rows.positions[row, :count] = valid
    rows.spans[row] = rows.spans.new_tensor([first, count, end])
    return grew


def _probe(keys: Tensor, rows: Rows, row: int, count: int) -> Tensor:
    """[PROBES, H, D]: the newest of the first `count` keys, and others evenly spread before it."""
    ranks = count - 1 - (count - 1) * torch.arange(PROBES, device=keys.device) // PROBES
    return keys[row, :, positions_of(rows, row, ranks)].transpose(0, 1)
