"""Finds what a model's attention does by running it, and intercepts that attention in the loop's passes."""
