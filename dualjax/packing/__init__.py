"""Examples as padded arrays of a few fixed shapes: batches and minibatches."""
