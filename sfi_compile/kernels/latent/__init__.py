"""Dense attention to a latent store: all query heads share one key, whose first elements are also the value.

The view's one head may pose as several. It takes one token a row, and no bias.
"""
