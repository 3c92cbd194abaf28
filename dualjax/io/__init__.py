"""Logs and contexts from files, and logs back into them."""

from dualjax.io.contexts import Contexts, read_contexts
from dualjax.io.read import LogSource, read_log
from dualjax.io.write import write_log

__all__ = ["Contexts", "LogSource", "read_contexts", "read_log", "write_log"]
