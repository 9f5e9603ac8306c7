"""The paper's Selector's constants, and what a user's own is given. docs/method.md has the formulas."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from sfi_compile.checks import checked_number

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


@dataclass(frozen=True, kw_only=True)
class SlowStep:
    """One layer's evidence: B rows, H KV heads, G query heads each, and N slots for valid positions, oldest first."""

    logits: Tensor  # [B, H, G, N], −inf past the row's end
    key_norms: Tensor  # [B, H, N]
    candidates: Tensor  # [B, 1, N], bool
    slow: Tensor  # [B, H], bool; the other heads hold zeros, and their scores are ignored


CustomSelector = Callable[[SlowStep], Tensor]
Selector = PaperSelector | CustomSelector
