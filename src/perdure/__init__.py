"""Durable AI agents on Temporal."""
