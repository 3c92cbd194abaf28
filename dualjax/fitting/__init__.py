"""From a log and a loss to a model: the inputs, the start, and the choice of solver."""
