"""Minimisers. They know nothing about bandits."""
