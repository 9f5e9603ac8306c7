from sfi_compile.kernels.common.step import BLOCK, round_up
from sfi_compile.kernels.slow_fast import Slots, SlowFastStep, Trigger


def open_slow_fast(step: SlowFastStep, slots: Slots, trigger: Trigger | None) -> None:
    """Gives each row its part of the scratch, and flags the slow ones.

    A row whose part would not fit cannot select. It reads everything, and stays due.
    """
    batch, budget, used = step.batch, step.budget, 0
    step.slow.fill_(1)
    step.selects.zero_()
    step.recent_starts.zero_()
    step.reads.copy_(batch.lengths)
    for row, (slot, length) in enumerate(zip(batch.slots.tolist(), batch.lengths.tolist(), strict=True)):
        step.offsets[row] = used // BLOCK
        used += round_up(length, BLOCK)
        if not length:
            continue
        if batch.is_new is not None and batch.is_new[row]:
            slots.age[slot], slots.boundary[slot] = budget.max_interval, 0
        age = int(slots.age[slot]) + 1
        is_slow = age >= budget.max_interval or (batch.is_slow is not None and bool(batch.is_slow[row]))
        if trigger is not None:
            table, token, before = trigger.table, int(trigger.tokens[row]), int(slots.boundary[slot])
            token_class = int(table.token_class[token]) if 0 <= token < len(table.token_class) else 0
            slots.boundary[slot] = after = int(table.next_state[token_class, before])
            fired = after % 2 == 1 if trigger.on_boundary else before % 2 == 1 and after % 2 == 0
            is_slow |= fired and age >= trigger.min_interval
        if used > step.shape.scratch:
            slots.age[slot] = budget.max_interval
        elif is_slow:
            step.selects[row] = 1
            slots.age[slot], slots.recent_start[slot] = 0, step.candidates(row).stop
        else:
            step.slow[row], slots.age[slot] = 0, age
            if (start := int(slots.recent_start[slot])) > budget.most_kept:
                step.recent_starts[row], step.reads[row] = start, budget.most_kept + length - start
