"""From an agent to a WorkflowDef."""
