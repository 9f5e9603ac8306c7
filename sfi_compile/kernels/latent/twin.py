import torch
from torch import Tensor

from sfi_compile.kernels.attention import Attention, output_of
from sfi_compile.kernels.attention.twin import capped
from sfi_compile.kernels.step import Evidence, Step
from sfi_compile.kernels.view import KVView
from sfi_compile.kernels.view.twin import read_rows


def attend_latent(attention: Attention, step: Step, evidence: Evidence | None) -> Tensor:
    view, output = attention.view, output_of(attention).zero_()
    one_head = KVView(view.keys[:, :1], view.values[:, :1, :, :0], view.pages, view.scales)
    for row, length in enumerate(step.batch.lengths.tolist()):
        if not length:
            continue
        keys = read_rows(one_head, slice(row, row + 1), step.batch.positions_of(row, slice(0, length)))[0][0, 0]
        logits = capped(attention, attention.query[row, :, 0].to(keys.dtype) * attention.scale @ keys.T)
        if attention.sink_logits is not None:
            logits = torch.cat([logits, attention.sink_logits[row, :, None].to(logits.dtype)], 1)
        output[row, :, 0] = logits.softmax(1)[:, :length] @ keys[:, : output.shape[3]]
    return output
