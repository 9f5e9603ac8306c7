from torch import Tensor

from sfi_compile.kernels.guard import TRIGGER_MISS
from sfi_compile.kernels.schedule import BoundaryTable
from sfi_compile.kernels.step import BLOCK, Step, round_up


def open_step(step: Step, boundaries: BoundaryTable | None, scratch: int, counters: Tensor) -> None:
    """Give each row its part of `scratch` positions, and flag its slow heads.

    A row whose part would not fit cannot select. It drops its selections, reads everything, and stays due.
    """
    batch, heads, policy, used = step.batch, step.heads, step.policy, 0
    step.slow.zero_()
    for row, (slot, length) in enumerate(zip(batch.slots.tolist(), batch.lengths.tolist(), strict=True)):
        step.offsets[row] = used // BLOCK
        used += round_up(length, BLOCK)
        if not length:
            continue
        is_new = bool(batch.is_new[row])
        heads.steps[:, slot] = 0 if is_new else heads.steps[:, slot] + 1
        age = heads.age[:, slot].add_(1)
        slow = (age >= policy.max_interval) | (heads.forced[:, slot] != 0) | is_new
        if boundaries is not None and batch.tokens is not None:
            before, token = 0 if is_new else int(heads.boundary[0, slot, 0]), int(batch.tokens[row])
            token_class = int(boundaries.token_class[token]) if 0 <= token < len(boundaries.token_class) else 0
            heads.boundary[:, slot] = after = int(boundaries.next_state[token_class, before])
            fired = after % 2 == 1 if policy.fire_on_boundary else before % 2 == 1 and after % 2 == 0
            triggered = fired & (age >= policy.min_interval)
            if policy.drift_limit is not None:
                triggered &= heads.miss[:, slot].mean(-1) >= TRIGGER_MISS
            slow |= triggered
        if used <= scratch:
            step.slow[:, row] = slow
        else:
            heads.recent_start[:, slot], heads.age[:, slot] = 0, policy.max_interval
        # A head that the far guard stops has already read its subset.
        if policy.far_limit is not None:
            counters[3] += _fast_reads(step, row, slot, length)


def close_step(step: Step, counters: Tensor) -> None:
    """Restart the slow heads' ages and recent positions, and count.

    `counters` holds steps, head-steps, slow head-steps, positions read, and positions that dense would read.
    """
    counters[0] += step.batch.lengths.any()
    for row, (slot, length) in enumerate(zip(step.batch.slots.tolist(), step.batch.lengths.tolist(), strict=True)):
        if not length:
            continue
        is_slow = step.slow[:, row] != 0
        step.heads.age[:, slot].masked_fill_(is_slow, 0)
        step.heads.recent_start[:, slot].masked_fill_(is_slow, step.candidates(row).stop)
        total, slow = is_slow.numel(), int(is_slow.sum())
        counters[1:5] += counters.new_tensor([total, slow, slow * length, total * length])
        if step.policy.far_limit is None:
            counters[3] += _fast_reads(step, row, slot, length)


def _fast_reads(step: Step, row: int, slot: int, length: int) -> Tensor:
    recent_start = step.heads.recent_start[:, slot][step.slow[:, row] == 0]
    return (recent_start.clamp(max=step.policy.most_kept) + length - recent_start).sum()
