"""Pure translation between Perdure's definitions and Conductor's agent formats."""

from perdure.adapters.conductor.read.agents import external_names, from_agent_config
from perdure.adapters.conductor.tasks import required_workers, task_input, task_outcome
from perdure.adapters.conductor.workflow_def.planner import to_workflow_def
from perdure.adapters.conductor.write.agents import to_agent_config

__all__ = [
    "external_names",
    "from_agent_config",
    "required_workers",
    "task_input",
    "task_outcome",
    "to_agent_config",
    "to_workflow_def",
]
