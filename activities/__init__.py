"""All I/O and all user code."""
