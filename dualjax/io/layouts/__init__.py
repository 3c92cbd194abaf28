"""What the columns or lines mean: a table, a stream, or another tool's log."""
