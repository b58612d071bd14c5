"""What an agent is made of: its settings, tools, guardrails, conditions and steps."""
