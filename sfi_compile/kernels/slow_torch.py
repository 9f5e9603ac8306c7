"""Dense attention for the flagged heads."""

from torch import Tensor

from sfi_compile.kernels.buffers import Attention, Evidence, Heads, Partials, Rows
from sfi_compile.kernels.ranks_torch import heads_where, positions_from


def slow_attention(
    attention: Attention, output: Tensor, rows: Rows, heads: Heads, partials: Partials, evidence: Evidence | None
) -> None:
    """Overwrite the slow heads' part of `output` [B, H * G, 1, D]. A row with no valid position gets zeros."""
    by_head = (attention.keys.shape[1], -1)
    query, output = attention.query[:, :, 0].unflatten(1, by_head), output[:, :, 0].unflatten(1, by_head)
    for row, head in heads_where(heads.slow):
        valid = positions_from(rows, row, 0)
        keys = attention.keys[row, head, valid].float()
        logits = query[row, head].float() @ keys.T * attention.scale
        if attention.bias is not None:
            logits += attention.bias[row, valid]
        output[row, head] = logits.softmax(-1) @ attention.values[row, head, valid].float()
        if evidence is not None:
            evidence.logits[row, head, :, : len(keys)] = logits
            evidence.log_sums[row, head] = logits.logsumexp(-1)
            if evidence.key_norms is not None:
                evidence.key_norms[row, head, : len(keys)] = keys.norm(dim=-1)
