"""Dense attention on our kernels."""

from torch import Tensor

from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.step import Batch, Step
from sfi_compile.runtime.methods import Method


class Dense(Method):
    """The method whose every step is slow. A row may have several tokens, as when a draft is verified."""

    def open(self, batch: Batch) -> None:
        self.step = Step(*self._step_fields(batch))
        # This is also the ordinary launch after which kernels that overlap may load the batch early.
        self.step.reads.copy_(batch.lengths)

    def attend(self, layer: int, attention: Attention, is_counted: bool = True) -> Tensor:
        return self._attend_densely(attention, self.step.batch)
