"""Benchmarks, each a ratio to a peer or to the machine measured in the same run."""
