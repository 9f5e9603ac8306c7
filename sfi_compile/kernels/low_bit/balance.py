"""The balance: a power of two for each channel, which divides the keys and multiplies the queries.

A rotation spreads a vector's error evenly. Without the balance, a few large channels would set the error of all.
It comes from one pass over made-up tokens, in which attention gives zeros. So it depends on the model alone.
"""

import torch
from torch import Tensor

_TOKENS, _ID_STRIDE = 256, 7919
_RUN, _STRIDE = 32, 4  # tokens that stand for one block, and the positions between them
_LONGEST = 65536
_MOST_EXPONENT = 12


def made_up_tokens(vocabulary: int, longest: int | None, most: int = _TOKENS) -> tuple[Tensor, Tensor]:
    """Ids and positions. Those lie all over the context, since a rotary embedding moves an outlier between channels."""
    longest = min(longest or _LONGEST, _LONGEST)
    places = torch.arange(count := min(_TOKENS, most, longest), device="cpu")
    positions = places // _RUN * _RUN * longest // count + places % _RUN * _STRIDE
    return places * _ID_STRIDE % -(-vocabulary // 2), positions.clamp(max=longest - 1)  # special ids come last


def balance_of(query: Tensor, keys: Tensor) -> Tensor:
    """The balance [H, D], from the made-up tokens' queries [H * G, T, D] and keys [H, T, D].

    The square root of a channel's key spread over its query size gives the logits their least error. Channels within a
    factor of two of their head's median are left alone, since made-up tokens say no more than that.
    """
    centred = torch.cat([run - run.mean(1, keepdim=True) for run in keys.double().split(_RUN, 1)], 1)
    squares = query.double().unflatten(0, (len(keys), -1)).square().mean((1, 2))
    exponents = (centred.square().mean(1) / squares).log2() / 4
    exponents = exponents.where(exponents.isfinite(), torch.nan)
    middle = exponents.isfinite().sum(1, keepdim=True) // 2  # `nanmedian` is refused in deterministic mode
    exponents = (exponents - exponents.sort(1).values.gather(1, middle)).nan_to_num().trunc()
    return exponents.clamp(-_MOST_EXPONENT, _MOST_EXPONENT).exp2().float()
