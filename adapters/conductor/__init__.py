"""Pure translation between Perdure's definitions and Conductor's agent formats."""

from perdure.adapters.conductor.plan import to_workflow_def
from perdure.adapters.conductor.reader import external_names, from_agent_config
from perdure.adapters.conductor.tasks import (
    required_workers,
    task_input,
    task_name,
    task_outcome,
    wire_messages,
)
from perdure.adapters.conductor.writer import to_agent_config

__all__ = [
    "external_names",
    "from_agent_config",
    "required_workers",
    "task_input",
    "task_name",
    "task_outcome",
    "to_agent_config",
    "to_workflow_def",
    "wire_messages",
]
