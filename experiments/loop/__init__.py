"""The loop of serving, logging and learning, for `experiments.rounds`."""
