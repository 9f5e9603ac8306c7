"""The constants of the two selectors. docs/method.md has the formulas and kernels/score_* computes them."""

import math
from dataclasses import dataclass

from sfi_compile.checks import checked_number

# The paper selector's fixed constants.
NORM_FLOOR = 1e-12
MIX_FLOOR = 1e-37  # keeps the logarithm finite where float32 underflows
KEY_NORM_POWER = -0.5
DECAY_RATE = -math.log(0.6) / 0.9
DECAY_POWER = 1.8
TAIL_POWER = 0.4
POSITION_POWER = 0.7
NMS_RADIUS = 16
CROSS_HEAD_TEMPERATURE = 2.0


@dataclass(frozen=True, kw_only=True)
class LookaheadSelector:
    """Scores a position by the attention on it, or on an earlier one less `penalty + decay * distance`."""

    penalty: float = 1.0
    decay: float = 0.05

    def __post_init__(self) -> None:
        for name in ("penalty", "decay"):
            object.__setattr__(self, name, checked_number(name, getattr(self, name), 0))


@dataclass(frozen=True, kw_only=True)
class PaperSelector:
    """The published selector: evidence fused with a prior, then soft NMS and cross-head competition."""

    alpha: float = 0.5
    lambda_clip: float = 0.02
    alpha_soft: float = 0.5
    alpha_cross: float = 0.35

    def __post_init__(self) -> None:
        bounds = {"alpha": (0.1, 1), "lambda_clip": (0, 1), "alpha_soft": (0, math.inf), "alpha_cross": (0, math.inf)}
        for name, (least, most) in bounds.items():
            object.__setattr__(self, name, checked_number(name, getattr(self, name), least, most))


Selector = LookaheadSelector | PaperSelector
NAMED_SELECTORS: dict[str, Selector] = {"lookahead": LookaheadSelector(), "paper": PaperSelector()}
