"""A whole tree of runs at once: export it with its payloads, or delete it."""

import base64
import json
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import WorkflowHistory

from perdure.activities.stores.blobs import Blobs
from perdure.core import names
from perdure.core.errors import DefinitionError, PerdureError, RunNotFoundError
from perdure.sdk.history import Reader
from perdure.sdk.status import describe_open, summary_of

FORMAT = 1


@dataclass(frozen=True)
class Recording:
    """All that Temporal and the payload store hold of a run. Encrypted content stays encrypted."""

    workflow_id: str
    histories: list[WorkflowHistory]
    """One for each Temporal run: the run's own, then its sub-agents'."""
    payloads: dict[str, bytes]

    def to_json(self) -> str:
        histories = [{"workflow_id": each.workflow_id, **each.to_json_dict()} for each in self.histories]
        payloads = {key: base64.b64encode(data).decode() for key, data in self.payloads.items()}
        return json.dumps(
            {"format": FORMAT, "workflow_id": self.workflow_id, "histories": histories, "payloads": payloads}
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.to_json())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            return cls.from_json(Path(path).read_bytes())
        except (OSError, DefinitionError) as error:
            raise DefinitionError(
                f"{path}: {error.strerror if isinstance(error, OSError) else error}"
            ) from None

    @classmethod
    def from_json(cls, text: str | bytes | dict[str, Any]) -> Self:
        """Read `to_json`'s text, or one history as Temporal's CLI or UI exports it."""
        try:
            data = text if isinstance(text, dict) else json.loads(text)
            if "events" in data:
                data = {"format": FORMAT, "histories": [data], "payloads": {}}
            if data["format"] > FORMAT:
                raise DefinitionError("A later version of Perdure wrote this history. Upgrade to read it.")
            histories = [_history(each) for each in data["histories"]]
            payloads = {key: base64.b64decode(value) for key, value in data["payloads"].items()}
            return cls(histories[0].workflow_id, histories, payloads)
        except DefinitionError:
            raise
        except Exception as error:
            raise DefinitionError(
                f"This is not a run's history ({type(error).__name__}: {str(error)[:200]}). "
                "Write one with `perdure export`."
            ) from None


def _history(data: dict[str, Any]) -> WorkflowHistory:
    events = WorkflowHistory.from_json("", {"events": data["events"]}).events
    started = events[0].workflow_execution_started_event_attributes
    return WorkflowHistory(data.get("workflow_id") or started.workflow_id, events)


async def record(reader: Reader, blobs: Blobs, run_id: str) -> Recording:
    given = await reader.input(run_id)
    histories = [history async for _, history in _tree(reader, run_id)]
    payloads = await blobs.dump(names.root_of(run_id))
    if given.lineage.scope:
        payloads |= await blobs.dump(given.lineage.scope)
    # The input of a scheduled run is filed under its schedule.
    for payload in histories[0].events[0].workflow_execution_started_event_attributes.input.payloads:
        if (
            payload.external_payloads
            and (key := json.loads(payload.data)["claimData"]["key"]) not in payloads
        ):
            payloads[key] = await blobs.as_stored(key)
    return Recording(run_id, histories, payloads)


async def delete_run(reader: Reader, blobs: Blobs, run_id: str) -> int:
    """What the run added to a conversation belongs to that conversation, and stays."""
    if run_id != names.root_of(run_id):
        raise PerdureError(f"{run_id} is part of run {names.root_of(run_id)}. Delete that one.")
    if not (await summary_of(reader, (await reader.describe(run_id)).workflow_execution_info)).is_complete:
        raise PerdureError(f"Run {run_id} has not ended. Cancel it first.")
    runs = [(history.workflow_id, temporal_run) async for temporal_run, history in _tree(reader, run_id)]
    run_ids = {workflow_id for workflow_id, _ in runs}
    if await describe_open(reader, run_ids):
        raise PerdureError(
            f"Sub-agents of run {run_id} are still stopping. Try again once a worker has ended them."
        )
    await blobs.delete(run_id)
    # The root goes last, so that a deletion which was cut short can be run again.
    for workflow_id, temporal_run in reversed(runs):
        execution = WorkflowExecution(workflow_id=workflow_id, run_id=temporal_run)
        request = DeleteWorkflowExecutionRequest(
            namespace=reader.client.namespace, workflow_execution=execution
        )
        await reader.ask(workflow_id, reader.client.workflow_service.delete_workflow_execution, request)
    return len(run_ids)


async def _tree(reader: Reader, run_id: str) -> AsyncIterator[tuple[str, WorkflowHistory]]:
    """Each Temporal run of a tree that is still retained, with its id."""
    waiting = [(run_id, (await reader.describe(run_id)).workflow_execution_info.first_run_id)]
    for workflow_id, temporal_run in waiting:
        try:
            events = [event async for page in reader.pages(workflow_id, temporal_run) for event in page]
        except RunNotFoundError:
            continue
        yield temporal_run, WorkflowHistory(workflow_id, events)
        if following := events[-1].workflow_execution_continued_as_new_event_attributes.new_execution_run_id:
            waiting.append((workflow_id, following))
        children = (
            event.child_workflow_execution_started_event_attributes.workflow_execution for event in events
        )
        waiting += [(child.workflow_id, child.run_id) for child in children if child.workflow_id]
