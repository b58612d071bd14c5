"""Do to a run's histories what retention does, without the wait."""

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.service import RPCError

from perdure.sdk.client.internals import run_on
from support.durable import client_of
from support.processes import eventually

ENDINGS = [
    f"workflow_execution_{how}_event_attributes" for how in ("continued_as_new", "completed", "terminated")
]


def closed_histories(handle):
    """The workflow id and Temporal run id of each closed history of a run and its sub-agents."""
    return [
        (history.workflow_id, history.run_id)
        for history in handle.history().histories
        if history.events[-1].WhichOneof("attributes") in ENDINGS
    ]


def is_gone(runtime, workflow_id, run_id):
    try:
        run_on(runtime, client_of(runtime).get_workflow_handle(workflow_id, run_id=run_id).describe())
    except RPCError:
        return True
    return False


def expire(runtime, histories):
    """Remove histories, as retention does."""
    client = client_of(runtime)
    for workflow_id, run_id in histories:
        execution = WorkflowExecution(workflow_id=workflow_id, run_id=run_id)
        request = DeleteWorkflowExecutionRequest(namespace=client.namespace, workflow_execution=execution)
        run_on(runtime, client.workflow_service.delete_workflow_execution(request))
    eventually(lambda: all(is_gone(runtime, *each) for each in histories))
