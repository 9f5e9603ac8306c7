"""What made a cache's K and V. They serve a model only while it has the same."""

import importlib.util
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sfi_compile import kernels
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.makeup import Makeup
from sfi_compile.runtime.ops import made_current


@dataclass(frozen=True)
class Origin:
    weights: list[int]  # their checksums, since no count of writes shows one through `.data`
    others: list[int]
    settings: list[tuple[str, Any]]
    has_users_code: bool

    @classmethod
    def of(cls, makeup: Makeup) -> "Origin":
        checksums = _checksums([*(each for _, each in makeup.weights), *makeup.others])
        count = len(makeup.weights)
        return cls(checksums[:count], checksums[count:], makeup.settings, bool(makeup.users_code))

    def after_running(self, decoder: Decoder) -> "Origin":
        """The origin after our passes. What a user's code has noted in them is no change, but new weights are."""
        if self.has_users_code and (later := Origin.of(Makeup(decoder))).weights == self.weights:
            return later
        return self


def _checksums(tensors: list[Tensor]) -> list[int]:
    devices, by_device = [each.device for each in tensors], {}
    for device in set(devices):
        has_kernel = device.type == "cuda" and importlib.util.find_spec("triton") is not None
        own = [each for each, place in zip(tensors, devices, strict=True) if place == device]
        kernel_set = kernels.load_kernels("triton" if has_kernel else "reference")
        with made_current(device):
            by_device[device] = iter(kernel_set.checksums(own).tolist())
    return [next(by_device[device]) for device in devices]
