"""The balance: a power of two for each channel, which divides the keys and multiplies the queries before a rotation.

A rotation spreads a vector's error evenly. Without the balance, a few large channels would set the error of all.
Where rows can share pages, it comes from one pass over made-up tokens, in which attention gives zeros.
"""

import torch
from torch import Tensor

_TOKENS, _ID_STRIDE = 256, 7919
_RUN, _STRIDE = 32, 4  # tokens that stand for one block, and the positions between them
_LONGEST = 65536
_LEAST_EXPONENT = 1.5  # a channel that is nearer its head's median is left alone
_MOST_EXPONENT = 12
TINY = 2.0**-100


def made_up_tokens(vocabulary: int, longest: int | None, most: int = _TOKENS) -> tuple[Tensor, Tensor]:
    """Ids and positions. Those lie all over the context, since a rotary embedding moves an outlier between channels."""
    longest = min(longest or _LONGEST, _LONGEST)
    places = torch.arange(count := min(_TOKENS, most, longest), device="cpu")
    positions = places // _RUN * _RUN * longest // count + places % _RUN * _STRIDE
    return places * _ID_STRIDE % -(-vocabulary // 2), positions.clamp(max=longest - 1)  # special ids come last


def balance_of(query: Tensor, keys: Tensor) -> Tensor:
    """The balance [H, D], from the made-up tokens' queries [H * G, T, D] and keys [H, T, D].

    The root of the keys' spread over the queries' size gives the logits their least error. But made-up tokens say
    little, so no channel of the keys is moved away from the median, or past it.
    """
    centred = torch.cat([run - run.mean(1, keepdim=True) for run in keys.float().split(_RUN, 1)], 1)
    queries = _excess(query.float().unflatten(0, (len(keys), -1)).square().mean((1, 2)))
    keys = _excess(centred.square().mean(1))
    exponents = ((keys - queries) / 2).clamp(keys.clamp(max=0), keys.clamp(min=0))
    rounded = (exponents + 0.5).floor().clamp(-_MOST_EXPONENT, _MOST_EXPONENT)
    return rounded.where(exponents.abs() >= _LEAST_EXPONENT, 0).exp2()


def log_sizes(squares: Tensor) -> Tensor:
    """The logarithms of the roots, to base 2. They are finite."""
    return squares.where(squares > TINY, TINY).clamp(max=1 / TINY).log2() / 2


def _excess(squares: Tensor) -> Tensor:
    """The logarithm of each channel's size over the median."""
    sizes = log_sizes(squares)
    return sizes - sizes.sort(1).values[:, sizes.shape[1] // 2, None]
