"""Questions about a graph from Dynamo, and a way to edit a copy of it."""


class Refusal(Exception):
    """Why a match fails. For an attention layer it is worded to follow the layer's name."""
