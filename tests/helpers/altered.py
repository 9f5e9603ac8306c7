"""`sfi eval` with one thing altered, for docs/results.md: `python altered.py CHANGE MODEL FLAGS...`.

outliers     two rotary pairs of each key are 32 times as large, and the queries' as much smaller
compiled     those outliers, with torch.compile as the way in
bias         after the rotary embedding, four channels of each key gain 20 times the keys' usual size
SINK,NEWEST  a low-bit cache's edges have those sizes
"""

import sys
from unittest import mock

import torch
from coding import plant_outliers

from sfi_compile.cli import evaluation, main
from sfi_compile.evaluation import readers
from sfi_compile.kernels import low_bit
from sfi_compile.models.refusals import Unsupported


def plant_bias(model):
    """All of a query's logits move alike, so its softmax stays as it is."""
    module, attention = sys.modules[type(model).__module__], model.model.layers[0].self_attn
    rotate, sizes = module.apply_rotary_pos_emb, []

    def measuring(*arguments, **keywords):
        query, keys = rotate(*arguments, **keywords)
        sizes.append(keys.float().std().item())
        return query, keys

    module.apply_rotary_pos_emb = measuring
    model(torch.arange(1000, 1256, device=model.device)[None])
    bias = torch.zeros(attention.head_dim, dtype=model.dtype, device=model.device)
    bias.view(2, -1)[:, -2:] = 20 * sum(sizes) / len(sizes)

    def apply_rotary_pos_emb(*arguments, **keywords):
        query, keys = rotate(*arguments, **keywords)
        return query, keys + bias

    module.apply_rotary_pos_emb = apply_rotary_pos_emb
    return model


if __name__ == "__main__":
    change, load = sys.argv[1], evaluation.load_model
    plant = {"outliers": lambda model: plant_outliers(model, 32), "bias": plant_bias}
    if change == "compiled":
        readers.OwnLoop, change = mock.Mock(side_effect=Unsupported("it was not to")), "outliers"
    if change in plant:
        evaluation.load_model = lambda *arguments: plant[change](load(*arguments))
    else:
        low_bit.SINK, low_bit.NEWEST = map(int, change.split(","))
    sys.exit(main(["eval", *sys.argv[2:]]))
