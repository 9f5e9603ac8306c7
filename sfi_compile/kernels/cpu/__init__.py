"""The usual step in C, for a CPU, where a twin's many small operations cost more than sparsity saves.

`launch.py` hands short rows, and whatever the C leaves out, to the twins. Both use the same state and scratch.
"""
