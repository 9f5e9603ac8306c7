from dataclasses import replace

import torch
from torch import Tensor

from sfi_compile.kernels.attention import Attention, output_of
from sfi_compile.kernels.attention.decode_reference import attend
from sfi_compile.kernels.attention.multi_query_reference import attend_multi_query
from sfi_compile.kernels.common.step import Batch
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.low_bit.addressing_reference import read_coded
from sfi_compile.kernels.low_bit.encode_reference import encode


def attend_coded(attention: Attention, batch: Batch) -> Tensor:
    """Stores any new K and V, and attends to all that a row's codes and edges give. There is no bias."""
    view, output, sinks = attention.view, output_of(attention).zero_(), attention.sink_logits
    if attention.new is not None:
        encode(view, attention.new, batch._replace(is_new=None), attention.query.shape[2])
    for row in batch.lengths.nonzero()[:, 0].tolist():
        keys, values = read_coded(view, batch, row, torch.arange(int(batch.lengths[row]), device=output.device))
        own, wide = slice(row, row + 1), KVView(keys[None], values[None])
        alone = replace(attention, query=attention.query[own], view=wide, output=None)
        alone = alone if sinks is None else replace(alone, sink_logits=sinks[own])
        if batch.queries is None:
            output[own] = attend(alone, Batch(batch.slots[own], batch.lengths[own]))
        else:
            output[own] = attend_multi_query(
                alone, Batch(batch.slots[own], batch.lengths[own], queries=batch.queries[own])
            )
    return output
