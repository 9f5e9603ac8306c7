"""The matcher, which reads attention, its cache and the token ids from a graph."""
