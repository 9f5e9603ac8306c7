"""A plan's layers by their names in the model. One graph may serve many of its blocks."""

import re
from dataclasses import dataclass, replace

from sfi_compile.adapter.plan import Plan
from sfi_compile.config import Config
from sfi_compile.runtime.counters import Skipped
from sfi_compile.runtime.notices import LEFT_DENSE, SLIDING

_NUMBER = re.compile(r"(?<![^.\[])\d+(?![^.\]])")
_UNPLACED = "dense_layers is set, and this graph does not show which layer it is"


@dataclass(frozen=True)
class Purpose:
    """What tells the states of one cache apart."""

    config: Config
    layers: tuple[str, ...]


@dataclass(frozen=True)
class Placement:
    purposes: list[Purpose]  # one for each group
    skipped: Skipped
    is_block: bool  # one of several numbered modules
    is_dense: bool

    def in_general(self, layer: str) -> str:
        """The layer's name without its block's number, so that all blocks give one warning."""
        return _NUMBER.sub("*", layer) if self.is_block else layer


def place(plan: Plan, caller: str) -> Placement:
    """The plan's placement when it runs in the call of the module whose path is `caller`."""
    skipped = tuple((layer.under(caller), reason) for layer, reason in plan.skipped)
    purposes = [Purpose(plan.config, tuple(layer.under(caller) for layer in group.layers)) for group in plan.groups]
    is_block = bool(_NUMBER.search(caller))
    if purposes and not plan.has_layer_numbers and (reason := _reason_to_stay_dense(plan, *purposes[0].layers)):
        # The graph is rewritten for the other blocks that share it, so this one runs dense on our kernels.
        dense = replace(purposes[0], config=replace(plan.config, max_interval=1))
        return Placement([dense], (*skipped, (dense.layers[0], reason)), is_block, is_dense=True)
    return Placement(purposes, skipped, is_block, is_dense=not purposes)


def _reason_to_stay_dense(plan: Plan, layer: str) -> str | None:
    if (match := _NUMBER.search(layer)) is None:
        return _UNPLACED if plan.config.dense_layers else None
    if int(match[0]) in plan.config.dense_layers:
        return LEFT_DENSE
    return SLIDING if int(match[0]) in plan.sliding_layers else None
