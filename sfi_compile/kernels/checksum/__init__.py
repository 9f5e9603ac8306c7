"""A 64-bit checksum of each of many tensors, which is the same on every device.

A tensor's bytes, padded with zeros, are lines of `LINE` int32 words. A line's sum is that of each word times its own
multiplier, in 64 bits, so no change to one word goes unseen. The checksum adds up a hash of each sum and its line's
number. Saved caches hold such checksums, so none of this may change.
"""

import functools

import torch
from torch import Tensor

from sfi_compile.kernels.token_sampling.noise_reference import mixed

LINE = 2048


@functools.cache
def multipliers(device: torch.device) -> Tensor:
    """The odd int32 [LINE] by which a line's words are multiplied."""
    return (mixed(torch.arange(LINE, device="cpu")) | 1).int().to(device)


def in_words(tensor: Tensor) -> Tensor:
    """The tensor, or a padded copy unless it is whole words that lie in order from a multiple of 16 bytes."""
    if tensor.is_contiguous() and not tensor.nbytes % 4 and not tensor.data_ptr() % 16:
        return tensor
    data = tensor.new_empty(tensor.numel()).copy_(tensor.detach().flatten()).view(torch.uint8)
    return torch.cat([data, data.new_zeros(-len(data) % 4)])
