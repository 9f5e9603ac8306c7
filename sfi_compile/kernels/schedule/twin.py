from torch import Tensor

from sfi_compile.kernels.guard import TRIGGER_MISS
from sfi_compile.kernels.schedule import BoundaryTable
from sfi_compile.kernels.sketch import position_bytes
from sfi_compile.kernels.step import BLOCK, Shape, Step, round_up


def open_step(step: Step, shape: Shape, boundaries: BoundaryTable | None, counters: Tensor) -> None:
    """Give each row its part of the scratch, and flag its slow heads.

    A row whose part would not fit cannot select. It drops its selections, reads everything, and stays due. So does a
    row that is too short for a scan to pay, or a new one, since a row that is new at every step would sketch in vain.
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
        heads.sketched[:, slot] *= not is_new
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
        if used <= shape.scratch and not (policy.bits and (is_new or length <= policy.most_read_whole)):
            step.slow[:, row] = slow
        else:
            heads.recent_start[:, slot], heads.age[:, slot] = 0, policy.max_interval
        # A head that the far guard stops has already read its subset.
        if policy.far_limit is not None:
            counters[3] += _subset_reads(step, slot, length, step.slow[:, row] == 0)


def close_step(step: Step, shape: Shape, counters: Tensor) -> None:
    """Restart the slow heads' ages and recent positions, and add to the first six of `runtime.counters.Counts`."""
    policy, heads, (sketch_bytes, kv_bytes) = step.policy, step.heads, position_bytes(shape, step.policy.bits)
    counters[0] += step.batch.lengths.any()
    for row, (slot, length) in enumerate(zip(step.batch.slots.tolist(), step.batch.lengths.tolist(), strict=True)):
        if not length:
            continue
        is_slow, stop = step.slow[:, row] != 0, step.candidates(row).stop
        heads.age[:, slot].masked_fill_(is_slow, 0)
        heads.recent_start[:, slot].masked_fill_(is_slow, stop)
        if policy.bits:
            heads.sketched[:, slot].masked_fill_(is_slow, round_up(stop, BLOCK) // BLOCK)
        total, slow = is_slow.numel(), int(is_slow.sum())
        reads, scanned = 0 if policy.bits else slow * length, slow * stop * sketch_bytes // kv_bytes
        if policy.bits:  # a head that reads everything counts as slow too
            slow = int((is_slow | (heads.recent_start[:, slot] == 0)).sum())
        counters[1:6] += counters.new_tensor([total, slow, reads, total * length, scanned])
        if policy.far_limit is None:
            counters[3] += _subset_reads(step, slot, length, ~is_slow | bool(policy.bits))


def _subset_reads(step: Step, slot: int, length: int, which: Tensor) -> Tensor:
    recent_start = step.heads.recent_start[:, slot][which]
    return (step.policy.kept_before(recent_start) + length - recent_start).sum()
