"""Bayesian regressions of the reward: a posterior for any model, updates, and reward models."""
