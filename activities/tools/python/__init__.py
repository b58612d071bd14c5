"""Python functions as tools, steps, guardrails and other callbacks."""
