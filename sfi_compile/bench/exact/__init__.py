"""Exact mode: acceptance on a checkpoint, or step costs on random weights and a projection from both."""
