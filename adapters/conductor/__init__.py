"""The Agentspan/Conductor wire format."""
