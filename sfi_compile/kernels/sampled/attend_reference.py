import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.attention.decode_reference import attend, logits_of, softmax
from sfi_compile.kernels.common.addressing_reference import KEYS, VALUES, address, read
from sfi_compile.kernels.sampled import SampledStep
from sfi_compile.kernels.sampled.draw_reference import draw


def attend_sampled(attention: Attention, step: SampledStep) -> Tensor:
    """Attention over sink, a new sample and recent for the fast rows, and over everything for the others."""
    view, batch = attention.view, step.batch
    output = attend(attention, batch._replace(lengths=batch.lengths * (step.selects == 0)))
    for row in step.selecting_rows():
        drawn, log_weights = draw(step, row)
        everything, candidates = torch.arange(int(batch.lengths[row]), device=drawn.device), step.candidates(row)
        exact = torch.cat([everything[: candidates.start], everything[candidates.stop :]])
        positions = batch.positions_of(row, torch.cat([drawn, exact.expand(len(drawn), -1)], 1))
        where = address(view, row, positions)
        logits = logits_of(attention, row, read(view, KEYS, where), positions)
        weights = softmax(attention, row, logits + F.pad(log_weights, (0, len(exact)))[:, None])
        output[row, :, 0] = (weights @ read(view, VALUES, where)).flatten(0, 1)
    return output
