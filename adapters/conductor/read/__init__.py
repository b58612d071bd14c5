"""From an AgentConfig to a definition."""
