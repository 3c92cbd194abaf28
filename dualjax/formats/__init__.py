"""The policy file: one writer, and a migration from each earlier version that was released."""
