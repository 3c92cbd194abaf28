"""A learnt policy: its requests, its rankings and its file."""
