"""The guards: the drift guard's check before attention, and what either guard keeps of a slow step.

docs/method.md has the formulas, and these are their constants.
"""

DRIFT_POWER = 6
DRIFT_MEMORY = 64  # steps
MISS_MEMORY = 32  # slow steps
MISS_PRIOR = 0.12**2
MISS_PRIOR_WEIGHT = 0.5  # in slow steps
TRIGGER_MISS = 0.05**2  # a head that misses less than this sits out the trigger
DRIFT_FLOOR = 1e-12
