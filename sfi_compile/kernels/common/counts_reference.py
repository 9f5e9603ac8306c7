from torch import Tensor

from sfi_compile.kernels.common.step import Step


def count_step(step: Step, counters: Tensor, scanned_bytes: int = 0, kv_bytes: int = 1) -> None:
    """Adds the step to `counters`. A fast row also reads `scanned_bytes` of each position before its recent ones."""
    heads = step.shape.layers * step.shape.heads
    counters[0] += step.batch.lengths.any()
    for length, slow, read in zip(step.batch.lengths.tolist(), step.slow.tolist(), step.reads.tolist(), strict=True):
        running = heads * (length > 0)
        scanned = (1 - slow) * (length - step.budget.recent) * running * scanned_bytes // kv_bytes
        counters[1:6] += counters.new_tensor((running, running * slow, heads * read, heads * length, scanned))
