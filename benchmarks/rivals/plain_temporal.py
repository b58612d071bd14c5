"""Start a workflow as the Temporal contenders' own docs do."""

from typing import Any

from contender import QUEUE, Run
from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy


def starter(client: Client, workflow: Any, **options: Any) -> Run:
    async def run(name: str, prompt: str, team: bool) -> tuple[str, list[str]]:
        return name, await client.execute_workflow(
            workflow.run,
            args=[prompt, team],
            id=name,
            task_queue=QUEUE,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            **options,
        )

    return run
