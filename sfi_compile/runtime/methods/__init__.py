"""The methods, one class each. A step is `open`, then `attend` for each layer, then `close`."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor

from sfi_compile.config import Config
from sfi_compile.kernels import Kernels
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.step import Batch, Budget, Shape, Step
from sfi_compile.kernels.low_bit import signs_for
from sfi_compile.kernels.slow_fast import BoundaryTable

INT32_SAFE = 2**29  # counts are cut to this, so that the kernels' sums cannot overflow


class Method(ABC):
    """A method's state for a group of layers of one shape. All its memory is allocated at once.

    Between steps, rows may join, leave and change order.
    """

    keeps_selection: ClassVar[bool] = False  # from step to step, so each layer must attend exactly once in each
    step: Step  # the newest

    def __init__(
        self, config: Config, shape: Shape, kernels: Kernels, counters: Tensor, boundaries: BoundaryTable | None
    ) -> None:
        self.config = config
        self.shape = shape
        self.kernels = kernels
        self.budget = self.budget_for(config, shape.width)
        self.fits_budget = False  # the caller's promise that no row is longer than `budget.most_read_whole`
        self.lasting: list[Tensor] = []  # what one step leaves for the next
        self.scratch: list[Tensor] = []
        self._counters = counters
        self._boundaries = boundaries
        slow, selects, offsets, reads = (shape.zeros(shape.rows) for _ in range(4))
        self._by_row = slow.fill_(1), selects, offsets, reads
        if shape.key_bits:
            signs_for(shape.device)  # which could not be made during a capture
        self._allocate()

    @classmethod
    def budget_for(cls, config: Config, width: int = 1) -> Budget:
        """For steps of up to so many tokens a row."""
        counts = config.sink, config.recent, config.selected, config.max_interval or INT32_SAFE
        sink, recent, selected, max_interval = (min(count, INT32_SAFE) for count in counts)
        return Budget(sink, recent, selected, config.tolerance, max_interval, sink + recent + selected)

    @classmethod
    def fast_reads(cls, config: Config, length: int) -> int:
        """The most positions that a fast step reads of a row of that length."""
        return cls.budget_for(config).size

    @classmethod
    def needs_sketch(cls, config: Config, capacity: int) -> bool:
        """Whether its views need a sketch, for rows of up to that length. Its steps then extend that sketch."""
        return False

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.lasting, *self.scratch))

    @abstractmethod
    def open(self, batch: Batch) -> None: ...

    @abstractmethod
    def attend(self, layer: int, attention: Attention, is_counted: bool = True) -> Tensor:
        """One layer's output. If a layer attends again in the same step, only one of its calls `is_counted`."""

    def close(self) -> None:
        self.settle()
        self.kernels.count_step(self.step, self._counters)

    def resume(self, sketched: Tensor) -> None:  # noqa: B027
        """Gives all slots to rows that were just prefilled, and whose views have so many blocks [S] sketched."""

    def forget_sketch(self) -> None:  # noqa: B027
        """Has the next step make the sketch anew, since K may have been edited."""

    def settle(self) -> None:  # noqa: B027
        """Makes the current stream wait for work on any other, as it must wherever a graph may end."""

    def _allocate(self) -> None:  # noqa: B027
        pass

    def _attend_densely(self, attention: Attention, batch: Batch) -> Tensor:
        kernels = self.kernels
        if attention.view.codes is not None:
            return kernels.attend_coded(attention, batch)
        kernels.store_kv(attention, batch)
        return (kernels.attend if batch.queries is None else kernels.attend_multi_query)(attention, batch)

    def _step_fields(self, batch: Batch) -> tuple[Batch, Budget, Shape, Tensor, Tensor, Tensor, Tensor]:
        slow, selects, offsets, reads = (each[: len(batch.lengths)] for each in self._by_row)
        # Without the tokens, or Triton would compile all kernels anew for their dtype and alignment.
        return batch._replace(tokens=None), self.budget, self.shape, slow, selects, offsets, reads


def tensors_in(*groups: tuple) -> list[Tensor]:
    return [each for group in groups for each in group if isinstance(each, Tensor)]
