import torch
from torch import Tensor

from sfi_compile.kernels.attention import Attention, output_of
from sfi_compile.kernels.attention.decode_reference import by_group, capped
from sfi_compile.kernels.common.addressing_reference import read_whole
from sfi_compile.kernels.common.step import Batch


def seen_among_new(batch: Batch, row: int, width: int) -> Tensor:
    """[W, W]: which of its row's new tokens each of them sees."""
    places = torch.arange(width, device=batch.lengths.device)
    if batch.ancestors is None:
        return places <= places[:, None]
    return batch.ancestors[row, :width, None] >> places & 1 != 0


def attend_multi_query(attention: Attention, batch: Batch) -> Tensor:
    """Attention with no bias. What a token past a row's `queries` gets is finite, and means nothing."""
    output = output_of(attention).zero_()
    assert batch.queries is not None
    for row, (length, count) in enumerate(zip(batch.lengths.tolist(), batch.queries.tolist(), strict=True)):
        if not length:
            continue
        keys, values, _ = read_whole(attention.view, batch, row)
        query = by_group(attention, attention.query[row, None, :, :count])[0].float() * attention.scale
        logits = capped(attention, query.flatten(1, 2) @ keys.mT).view(-1, count, length)
        logits[..., length - count :].masked_fill_(~seen_among_new(batch, row, count), -torch.inf)
        if batch.oldest is not None:
            logits.masked_fill_(torch.arange(length, device=keys.device) < batch.oldest[row, :count, None], -torch.inf)
        if attention.sink_logits is not None:
            logits = torch.cat([logits, attention.sink_logits[row, :, None, None].float().expand(-1, count, 1)], -1)
        weights = logits.softmax(-1)[..., :length].reshape(len(keys), -1, length)
        output[row, :, :count] = (weights @ values).view(-1, count, values.shape[2])
    return output
