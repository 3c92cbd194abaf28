"""The validated log, and the encoded examples that a model learns from."""
