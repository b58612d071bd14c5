"""Work out which folders of the payload store nothing in a namespace refers to."""

import re
from collections import defaultdict
from collections.abc import Iterable

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import WorkflowExecutionStatus

from perdure.activities.storage.blobs import Blobs
from perdure.activities.storage.folders import Folder, folder_name, readable
from perdure.core import names
from perdure.core.errors import UnavailableError, UnreadableError
from perdure.sdk.client import references
from perdure.sdk.client.references import SCHEDULER_PREFIX, claims_in, for_each, schedule_scope
from perdure.sdk.client.schedule_files import SCHEDULE_NOTE
from perdure.sdk.history.listing import listed
from perdure.sdk.history.reader import HistoryReader

_OWN_TYPES = "perdure."
_CONVERSATION = re.compile(r"(?P<prefix>[\w-]+-)chat-[0-9a-f]{24}")


async def unused_among(
    reader: HistoryReader, blobs: Blobs, folders: Iterable[Folder], cutoff: float
) -> list[Folder]:
    """Those of the folders, last written before `cutoff`, that no workflow and no schedule refers to.

    Raises `UnavailableError` if Temporal's list of workflows proves to be incomplete.
    """
    search = _Search(reader, blobs, folders, cutoff)
    # Schedules come first, so that one which is deleted meanwhile has all its runs in the list of workflows.
    for step in (search.schedules, search.workflows, search.conversations, search.unlisted):
        if search.unused:
            await step()
    return list(search.unused.values())


class _Search:
    """Each step strikes the folders that it finds a use for from `unused`."""

    def __init__(self, reader: HistoryReader, blobs: Blobs, folders: Iterable[Folder], cutoff: float) -> None:
        self.unused = {folder.name: folder for folder in folders}
        self._reader, self._blobs, self._cutoff = reader, blobs, cutoff
        self._use("")  # Where a payload goes whose workflow is not known.

    async def schedules(self) -> None:
        """A schedule uses the folder of its input, and that of the result that it will hand on."""
        await for_each(await references.schedule_ids(self._reader), self._schedule)

    async def workflows(self) -> None:
        """A workflow uses its own folder and its parent's, and any other that its history claims."""
        foreign, scheduled = list[WorkflowExecution](), defaultdict[str, list[WorkflowExecution]](list)
        async for info in listed(self._reader, ""):
            workflow_id = info.execution.workflow_id
            self._use(workflow_id, info.parent_execution.workflow_id, scope := schedule_scope(workflow_id))
            # A copy, or the whole page of the list would stay in memory.
            execution = WorkflowExecution(workflow_id=workflow_id, run_id=info.execution.run_id)
            if not info.type.name.startswith(_OWN_TYPES):
                foreign.append(execution)
            elif scope:
                scheduled[scope].append(execution)
        await for_each(foreign, self._history)
        for scope, executions in scheduled.items():
            start = readable(f"{scope}-")
            if any(name.startswith(start) for name in self.unused):
                await for_each(executions, self._start)

    async def conversations(self) -> None:
        """A run uses its conversation's folder, even after someone has ended the conversation's workflow."""
        by_agent = defaultdict[str, list[str]](list)
        for folder in self.unused.values():
            if found := _CONVERSATION.fullmatch(folder.scope or ""):
                by_agent[found["prefix"]].append(found[0])
        for prefix, conversations in by_agent.items():
            query = f"WorkflowType = '{names.RUN_WORKFLOW}' AND WorkflowId STARTS_WITH '{prefix}'"
            try:
                async for info in listed(self._reader, query):
                    label = await self._reader.label(info.memo)
                    for scoped in (label.agent, f"{label.agent}@{label.app}") if label.session_id else ():
                        self._use(
                            names.conversation_id(label.agent, scoped, label.tenant, label.session_id or "")
                        )
            except UnreadableError:
                self._use(*conversations)

    async def unlisted(self) -> None:
        """The lists lag, so ask by id for the workflow or the schedule that each folder is named after."""
        await for_each(list(self.unused.values()), self._ask_by_id)

    async def _ask_by_id(self, folder: Folder) -> None:
        if schedule_id := await self._blobs.read_note(folder, SCHEDULE_NOTE):
            await self._schedule(schedule_id)
        scope = await self._blobs.scope_of(folder)
        if not (scope and (info := await references.info_of(self._reader, scope))):
            return
        self._use(scope, info.parent_execution.workflow_id, schedule_scope(scope))
        is_open = info.status == WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_RUNNING
        if is_open and info.start_time.seconds < self._cutoff:
            raise UnavailableError(
                f"Temporal's list of workflows lacks {scope}, which has long been open, so it may lack "
                "others that refer to files. Nothing was removed. Try again once that list has caught up."
            )
        await self._start(info.execution)

    async def _schedule(self, schedule_id: str) -> None:
        if found := await references.schedule_of(self._reader, schedule_id):
            started = (each.workflow_id for each in references.latest_runs(found))
            self._use(found.schedule.action.start_workflow.workflow_id, *started)
            self._claim(claims_in(found))
            await self._history(WorkflowExecution(workflow_id=SCHEDULER_PREFIX + schedule_id))

    async def _history(self, execution: WorkflowExecution) -> None:
        if self.unused:
            self._claim(await references.claims_of(self._reader, execution))

    async def _start(self, execution: WorkflowExecution) -> None:
        self._claim(claims_in(await references.first_event(self._reader, execution)))

    def _use(self, *workflow_ids: str) -> None:
        for workflow_id in workflow_ids:
            self.unused.pop(folder_name(names.root_of(workflow_id)), None)

    def _claim(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.unused.pop(key.partition("/")[0], None)
