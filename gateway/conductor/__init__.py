"""Conductor's agent API, for unmodified Agentspan and Conductor clients."""
