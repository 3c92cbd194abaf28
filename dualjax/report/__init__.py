"""The parts of an HTML page about a verdict. It runs no script, and fetches nothing."""
