"""Pure translation between Perdure's definitions and Conductor's agent formats."""

from perdure.adapters.conductor.reader import external_names, from_agent_config
from perdure.adapters.conductor.tasks import (
    merged_state,
    required_workers,
    task_input,
    task_name,
    task_outcome,
    wire_messages,
)

__all__ = [
    "external_names",
    "from_agent_config",
    "merged_state",
    "required_workers",
    "task_input",
    "task_name",
    "task_outcome",
    "wire_messages",
]
