"""Find the worker that Temporal gave an activity to."""

from datetime import timedelta

from temporalio import activity
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryReverseRequest

from perdure.core import names


async def worker_queue(started_event_id: int) -> str:
    """The own task queue of the worker in this run's `ActivityTaskStarted` event, or "" if it has none."""
    client, info = activity.client(), activity.info()
    run = WorkflowExecution(workflow_id=info.workflow_id or "", run_id=info.workflow_run_id or "")
    request = GetWorkflowExecutionHistoryReverseRequest(
        namespace=client.namespace, execution=run, maximum_page_size=32
    )
    while True:
        page = await client.workflow_service.get_workflow_execution_history_reverse(
            request, retry=True, timeout=timedelta(seconds=10)
        )
        for event in page.history.events:
            if event.event_id == started_event_id:
                queue = event.activity_task_started_event_attributes.identity.rpartition(" ")[2]
                return queue if queue.startswith(names.WORKER_QUEUE_PREFIX) else ""
        if not page.next_page_token:
            return ""
        request.next_page_token = page.next_page_token
