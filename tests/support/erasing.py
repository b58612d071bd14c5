"""Ways to make histories expire and files age at once, and to see what is left."""

import os
import time
from pathlib import Path

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.service import RPCError

from perdure.core import names
from perdure.sdk.client.internals import connection_of, run_on
from support.processes import eventually

PADDING = " padding" * 5_000
"""Makes a prompt or an answer large enough for the payload store."""


def client_of(runtime):
    return run_on(runtime, connection_of(runtime).connect()).client


def executions(runtime, query):
    """What Temporal lists for a visibility query, oldest first."""

    async def listed(client):
        return sorted([each async for each in client.list_workflows(query)], key=lambda each: each.start_time)

    return run_on(runtime, listed(client_of(runtime)))


def exists(runtime, workflow_id, temporal_run=None):
    handle = client_of(runtime).get_workflow_handle(workflow_id, run_id=temporal_run)
    try:
        return bool(run_on(runtime, handle.describe()))
    except RPCError:
        return False


def expire(runtime, *workflow_ids, temporal_run=""):
    """Remove histories and nothing else, as the namespace's retention does."""
    client = client_of(runtime)
    for workflow_id in workflow_ids:
        execution = WorkflowExecution(workflow_id=workflow_id, run_id=temporal_run)
        request = DeleteWorkflowExecutionRequest(namespace=client.namespace, workflow_execution=execution)
        run_on(runtime, client.workflow_service.delete_workflow_execution(request))
    query = (
        f"RunId = '{temporal_run}'" if temporal_run else f"WorkflowId IN ({str(list(workflow_ids))[1:-1]})"
    )
    eventually(lambda: not any(exists(runtime, each, temporal_run or None) for each in workflow_ids))
    eventually(lambda: not executions(runtime, query))


def schedule_id(name):
    return f"{names.SCHEDULE_PREFIX}{name}@{os.environ['PERDURE_APP']}"


def renew_scheduler(runtime, name):
    """Make the workflow in which Temporal keeps a schedule continue as new. Returns the run that it ends."""
    handle = client_of(runtime).get_workflow_handle(f"temporal-sys-scheduler:{schedule_id(name)}")
    former = run_on(runtime, handle.describe()).run_id
    run_on(runtime, handle.signal("force-continue-as-new"))
    eventually(lambda: run_on(runtime, handle.describe()).run_id != former)
    return former


def trigger(runtime, name):
    """Make a schedule start one run now, and return that run's handle."""
    handle = client_of(runtime).get_schedule_handle(schedule_id(name))

    def recent():
        return [each.action.workflow_id for each in run_on(runtime, handle.describe()).info.recent_actions]

    # A run's id holds the second in which it began, and no id is used twice.
    before = recent()
    eventually(lambda: not any(time.strftime("%H:%M:%SZ", time.gmtime()) in each for each in before))
    run_on(runtime, handle.trigger())
    return runtime.handle(eventually(lambda: [each for each in recent() if each not in before])[0])


def files(store):
    found = {path.relative_to(store).as_posix() for path in Path(store).rglob("*") if path.is_file()}
    return {name for name in found if not name.startswith(".store-id/")}


def holds(store, text):
    """Whether any file of the store has this text."""
    return any(text.encode() in Path(store, name).read_bytes() for name in files(store))


def age(store, days=2):
    """Make every file look that old."""
    then = time.time() - days * 86_400
    for name in files(store):
        os.utime(Path(store, name), (then, then))
