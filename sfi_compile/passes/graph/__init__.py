"""Questions about a graph from Dynamo, and a way to edit a copy of it."""
