"""Estimates every candidate's logits from the sketch, and either draws from them at once or leaves them as evidence."""

# The power of a candidate's estimated attention that its chance follows. It is below 1 because estimates err.
TEMPERING = 0.8
