"""Scores taken apart by the user's own columns. Any model will do, as it is only asked to score."""
