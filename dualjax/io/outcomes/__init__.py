"""Outcomes that come in tables of their own, arrive late, or add up to a reward."""
