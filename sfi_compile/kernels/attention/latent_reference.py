import torch
from torch import Tensor

from sfi_compile.kernels.attention import Attention, output_of
from sfi_compile.kernels.attention.decode_reference import capped
from sfi_compile.kernels.common.addressing_reference import read_whole
from sfi_compile.kernels.common.step import Batch
from sfi_compile.kernels.common.view import KVView


def attend_latent(attention: Attention, batch: Batch) -> Tensor:
    view, output = attention.view, output_of(attention).zero_()
    one_head = KVView(view.keys[:, :1], view.values[:, :1, :, :0], view.pages, view.scales)
    for row, length in enumerate(batch.lengths.tolist()):
        if not length:
            continue
        keys = read_whole(one_head, batch, row)[0][0]
        logits = capped(attention, attention.query[row, :, 0].to(keys.dtype) * attention.scale @ keys.T)
        if attention.sink_logits is not None:
            logits = torch.cat([logits, attention.sink_logits[row, :, None].to(logits.dtype)], 1)
        output[row, :, 0] = logits.softmax(1)[:, :length] @ keys[:, : output.shape[3]]
    return output
