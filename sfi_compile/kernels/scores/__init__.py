"""The selectors' scores. Each function fills `Ranking.scores` for the slow heads' candidates."""
