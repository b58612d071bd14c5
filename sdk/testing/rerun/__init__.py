"""Run today's agent against a recorded run."""
