"""From an agent to an AgentConfig."""
