"""A schedule's folder in the payload store, which has each version of its input that was large.

The schedule shares that folder with the runs that it starts. Temporal's lists lag behind a new schedule,
a new run and a deletion alike, so notes in the folder name them.
"""

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DescribeScheduleResponse

from perdure.activities.storage.blobs import Blobs
from perdure.activities.storage.folders import Folder
from perdure.core import names
from perdure.core.base import digest
from perdure.sdk.client.references import (
    claims_in,
    first_event,
    for_each,
    latest_runs,
    schedule_ids,
    schedule_of,
    schedule_scope,
)
from perdure.sdk.history.listing import listed
from perdure.sdk.history.reader import HistoryReader

SCHEDULE_NOTE = "schedule"
"""Holds the schedule's id."""
_LAST_RUNS_NOTE = "last-runs"


async def is_in_use(reader: HistoryReader, blobs: Blobs, scope: str, folder: Folder) -> bool:
    """Whether a schedule, or a run that one started, needs this scope."""
    return await _has_schedule(reader, blobs, scope, folder) or bool(
        await _runs(reader, blobs, scope, folder)
    )


async def note_schedule(blobs: Blobs, schedule_id: str, schedule: DescribeScheduleResponse) -> None:
    """Name a schedule in its folder, if its input is there."""
    if claims_in(action := schedule.schedule.action.start_workflow):
        await blobs.write_note(action.workflow_id, SCHEDULE_NOTE, schedule_id)


async def release_for_schedule(
    reader: HistoryReader, blobs: Blobs, schedule: DescribeScheduleResponse
) -> None:
    """Erase the versions of a deleted schedule's input that none of its runs has."""
    if (await blobs.folder(scope := schedule.schedule.action.start_workflow.workflow_id)).blobs:
        if runs := "\n".join(f"{each.workflow_id} {each.run_id}" for each in latest_runs(schedule)):
            await blobs.write_note(scope, _LAST_RUNS_NOTE, runs)
        await _erase_unclaimed(reader, blobs, scope)


async def release_for_run(reader: HistoryReader, blobs: Blobs, run_id: str) -> None:
    """Erase the input of a scheduled run that is being deleted, unless its schedule or another run has it."""
    if (scope := schedule_scope(run_id)) and (folder := await blobs.folder(scope)).blobs:
        await blobs.write_note(scope, _deleted_note(run_id))
        if not await _has_schedule(reader, blobs, scope, folder):
            await _erase_unclaimed(reader, blobs, scope)


async def _erase_unclaimed(reader: HistoryReader, blobs: Blobs, scope: str) -> None:
    folder = await blobs.folder(scope)
    stored, claimed = {file.key for file in folder.blobs}, set[str]()

    async def read(execution: WorkflowExecution) -> None:
        if not stored <= claimed:
            claimed.update(claims_in(await first_event(reader, execution)))

    await for_each(await _runs(reader, blobs, scope, folder), read)
    await blobs.delete(scope, keep=claimed)


async def _has_schedule(reader: HistoryReader, blobs: Blobs, scope: str, folder: Folder) -> bool:
    def may_use(schedule_id: str) -> bool:
        name = schedule_id.removeprefix(names.SCHEDULE_PREFIX)
        return name == schedule_id or f"-{name.partition('@')[0]}" in scope

    noted = await blobs.read_note(folder, SCHEDULE_NOTE)
    for schedule_id in filter(None, dict.fromkeys((noted, *filter(may_use, await schedule_ids(reader))))):
        found = await schedule_of(reader, schedule_id)
        if found and found.schedule.action.start_workflow.workflow_id == scope:
            return True
    return False


async def _runs(reader: HistoryReader, blobs: Blobs, scope: str, folder: Folder) -> list[WorkflowExecution]:
    """The executions of a schedule's runs that have not been deleted. Some may have expired."""
    found = [info.execution async for info in listed(reader, f"WorkflowId STARTS_WITH '{scope}-'")]
    for line in (await blobs.read_note(folder, _LAST_RUNS_NOTE)).splitlines():
        run_id, _, temporal_run = line.partition(" ")
        found.append(WorkflowExecution(workflow_id=run_id, run_id=temporal_run))
    notes = folder.notes
    return [
        each
        for each in found
        if schedule_scope(each.workflow_id) == scope and _deleted_note(each.workflow_id) not in notes
    ]


def _deleted_note(run_id: str) -> str:
    return f"deleted-{digest(run_id)}"
