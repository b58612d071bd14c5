"""Agents inside a user's own Temporal workflows and workers."""
