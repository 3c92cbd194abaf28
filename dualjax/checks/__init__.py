"""The audit of a log: one module for each way in which real logs mislead."""
