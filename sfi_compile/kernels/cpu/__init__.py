"""The usual dense or sampled step in C, for a CPU, where a reference's small operations cost more than sampling saves.

`launch.py` hands short rows, and whatever the C leaves out, to the references. Both use the same state and scratch.
"""
