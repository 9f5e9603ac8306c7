"""The factory from which every way in gets a method's state."""

from torch import Tensor

from sfi_compile.config import Config
from sfi_compile.kernels import Kernels, kernels_for
from sfi_compile.kernels.common.step import Budget, Shape
from sfi_compile.kernels.slow_fast import BoundaryTable
from sfi_compile.runtime.methods import Method
from sfi_compile.runtime.methods.dense import Dense
from sfi_compile.runtime.methods.sampled import Sampled
from sfi_compile.runtime.methods.slow_fast import SlowFast

METHODS: dict[str, type[Method]] = {"dense": Dense, "sampled": Sampled, "slow-fast": SlowFast}


def new_state(
    config: Config,
    shape: Shape,
    counters: Tensor,
    boundaries: BoundaryTable | None = None,
    kernels: Kernels | None = None,
) -> Method:
    """The config's method, by default on the kernels of the shape's device."""
    return METHODS[config.method](config, shape, kernels or kernels_for(shape.device), counters, boundaries)


def budget_of(config: Config, width: int = 1) -> Budget:
    return METHODS[config.method].budget_for(config, width)


def fast_reads(config: Config, length: int) -> int:
    return METHODS[config.method].fast_reads(config, length)


def needs_sketch(config: Config, capacity: int) -> bool:
    return METHODS[config.method].needs_sketch(config, capacity)
