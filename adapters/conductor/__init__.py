"""Pure translation between Perdure's definitions and Conductor's agent formats."""

from perdure.adapters.conductor.read.agents import (
    external_names as external_names,
    from_agent_config as from_agent_config,
)
from perdure.adapters.conductor.tasks import (
    required_workers as required_workers,
    task_input as task_input,
    task_outcome as task_outcome,
)
from perdure.adapters.conductor.workflow_def.planner import to_workflow_def as to_workflow_def
from perdure.adapters.conductor.write.agents import to_agent_config as to_agent_config
