"""Deterministic orchestration. No user code runs here."""
