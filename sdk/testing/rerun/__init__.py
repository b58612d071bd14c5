"""Rerun an agent's current code against a recorded run."""
