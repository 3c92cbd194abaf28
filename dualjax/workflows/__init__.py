"""`fit`, `fit_grid`, `evaluate` and `tune`, which join the other folders' parts."""
