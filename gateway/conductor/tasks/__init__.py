"""Worker tasks: calls of functions that live in a client."""
