"""The sweep's machinery: flags, plans, workers and stored results."""
