"""A whole tree of runs at once: export it with its payloads, or delete it."""

import base64
import gzip
import json
import os
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import (
    DeleteWorkflowExecutionRequest,
    TerminateWorkflowExecutionRequest,
)
from temporalio.client import WorkflowHistory

from perdure.activities.storage.blobs import Blobs
from perdure.core import names
from perdure.core.errors import DefinitionError, PerdureError, RunNotFoundError
from perdure.core.runs import RunInput
from perdure.sdk.history.listing import Filter, listed
from perdure.sdk.history.reader import HistoryReader, not_found
from perdure.sdk.history.status import describe_open, summary_of

FORMAT = 1

_GZIP = b"\x1f\x8b"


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
        """Write `to_json`'s text, compressed if the name ends in `.gz`."""
        data = self.to_json().encode()
        Path(path).write_bytes(gzip.compress(data, mtime=0) if Path(path).suffix == ".gz" else data)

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
            if isinstance(text, bytes) and text.startswith(_GZIP):
                text = gzip.decompress(text)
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


async def record(reader: HistoryReader, blobs: Blobs, run_id: str) -> Recording:
    histories = [history async for _, history in _tree(reader, run_id)]
    if not histories:
        raise not_found(run_id)
    given = histories[0].events[0].workflow_execution_started_event_attributes.input.payloads[0]
    payloads = await blobs.dump(names.root_of(run_id))
    if scope := (await reader.decode(given, RunInput)).lineage.scope:
        payloads |= await blobs.dump(scope)
    # The input of a scheduled run is filed under its schedule.
    if given.external_payloads and (key := json.loads(given.data)["claimData"]["key"]) not in payloads:
        payloads[key] = await blobs.as_stored(key)
    return Recording(run_id, histories, payloads)


async def delete_run(reader: HistoryReader, blobs: Blobs, run_id: str) -> int:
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
        await _delete(reader, workflow_id, temporal_run)
    return len(run_ids)


async def delete_conversation(
    reader: HistoryReader, blobs: Blobs, agent: str, session_id: str, tenant: str
) -> int:
    """Remove a conversation, its files and those of its runs that are retained. Returns how many runs."""
    if not (isinstance(agent, str) and agent and session_id):
        raise DefinitionError("Name the conversation by its root agent and its session_id.")
    session_id, tenant = str(session_id), str(tenant or "")
    conversation = names.conversation_id(agent, tenant, session_id)
    # The list follows the runs by a moment, so the conversation's own record of them is read too.
    wanted, run_ids = Filter(agent=agent, session_id=session_id), await _joined(reader, conversation)
    async for info in listed(reader, wanted.query):
        label, run_id = await reader.label(info.memo), info.execution.workflow_id
        if wanted.admits(run_id, label) and label.tenant == tenant:
            run_ids.add(run_id)
    if still_open := await describe_open(reader, run_ids):
        run_id = still_open[0].workflow_execution_info.execution.workflow_id
        raise PerdureError(f"Run {run_id} of the conversation has not ended. Cancel it first.")
    deleted = 0
    for run_id in run_ids:
        with suppress(RunNotFoundError):
            deleted += await delete_run(reader, blobs, run_id)
    earlier = [info.execution.run_id async for info in listed(reader, f"WorkflowId = '{conversation}'")]
    with suppress(RunNotFoundError):
        # Deletion takes a while, and a run that began meanwhile must not be handed the old transcript.
        ending = TerminateWorkflowExecutionRequest(
            namespace=reader.client.namespace, workflow_execution=WorkflowExecution(workflow_id=conversation)
        )
        await reader.ask(conversation, reader.client.workflow_service.terminate_workflow_execution, ending)
    for temporal_run in ("", *earlier):
        with suppress(RunNotFoundError):
            await _delete(reader, conversation, temporal_run)
    await blobs.delete(conversation)
    return deleted


async def _joined(reader: HistoryReader, conversation: str) -> set[str]:
    try:
        events = [event async for page in reader.pages(conversation) for event in page]
    except RunNotFoundError:
        return set()
    signals = (event.workflow_execution_signaled_event_attributes for event in events)
    return {
        await reader.decode(signal.input.payloads[0], str)
        for signal in signals
        if signal.signal_name == names.ENQUEUE_SIGNAL
    }


async def _delete(reader: HistoryReader, workflow_id: str, temporal_run: str) -> None:
    execution = WorkflowExecution(workflow_id=workflow_id, run_id=temporal_run)
    request = DeleteWorkflowExecutionRequest(namespace=reader.client.namespace, workflow_execution=execution)
    await reader.ask(workflow_id, reader.client.workflow_service.delete_workflow_execution, request)


async def _tree(reader: HistoryReader, run_id: str) -> AsyncIterator[tuple[str, WorkflowHistory]]:
    """Each Temporal run of a tree that is still retained, with its id."""
    waiting = [run_id]
    for workflow_id in waiting:
        for temporal_run, history in await _chain(reader, workflow_id):
            yield temporal_run, history
            started = (event.child_workflow_execution_started_event_attributes for event in history.events)
            waiting += filter(None, (child.workflow_execution.workflow_id for child in started))


async def _chain(reader: HistoryReader, run_id: str) -> list[tuple[str, WorkflowHistory]]:
    """One run's Temporal runs in order. They are found from the last, since retention takes the first."""
    chain = []
    with suppress(RunNotFoundError):
        temporal_run = (await reader.describe(run_id)).workflow_execution_info.execution.run_id
        while temporal_run:
            events = [event async for page in reader.pages(run_id, temporal_run) for event in page]
            chain.append((temporal_run, WorkflowHistory(run_id, events)))
            temporal_run = events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    return chain[::-1]
