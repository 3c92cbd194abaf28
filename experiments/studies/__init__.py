"""The measurements behind the docs' figures, and the peers that they compare."""
