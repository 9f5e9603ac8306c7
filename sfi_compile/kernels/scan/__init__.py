"""Estimates every candidate's logits from the sketch, and leaves them as weights for a draw, or as evidence."""

# The power of a candidate's estimated attention that its weight is. It is below 1 because estimates err.
TEMPERING = 0.8
LOG2_WEIGHTS = (-100, 8)  # the least and the most


def most_factor(tolerance: float) -> float:
    """With a chance of this times its weight, a drawn position stands for at most `tolerance` of the softmax."""
    return max(tolerance, 1e-37) ** -TEMPERING
