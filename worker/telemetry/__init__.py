"""Traces, metrics and run ids in logs."""
