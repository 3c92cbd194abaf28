"""Judging policies on a log: `audit`, `evaluate` and `compare`."""
