"""Conductor's worker tasks: calls of functions that run in a client."""
