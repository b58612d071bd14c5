"""Export a run and its sub-agents, with their payloads, as one recording."""

import base64
import gzip
import json
import os
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from temporalio.client import WorkflowHistory

from perdure.activities.storage.blobs import Blobs
from perdure.core import names
from perdure.core.errors import DefinitionError, RunNotFoundError
from perdure.core.runs import RunInput
from perdure.sdk.history.reader import HistoryReader, continued_from, not_found

FORMAT = 1

_GZIP = b"\x1f\x8b"


@dataclass(frozen=True)
class Recording:
    """A run's Temporal histories and stored payloads, for `replay` and `rerun`.

    Get one from `handle.history()` or `Recording.load`. Encrypted content stays encrypted.
    """

    workflow_id: str
    histories: list[WorkflowHistory]
    """One history for each Temporal run: the run's own first, then its sub-agents'."""
    payloads: dict[str, bytes]
    """The run's files from the payload store, by key."""

    def to_json(self) -> str:
        """Serialise the recording as JSON text, which `from_json` reads."""
        histories = [{"workflow_id": each.workflow_id, **each.to_json_dict()} for each in self.histories]
        payloads = {key: base64.b64encode(data).decode() for key, data in self.payloads.items()}
        return json.dumps(
            {"format": FORMAT, "workflow_id": self.workflow_id, "histories": histories, "payloads": payloads}
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the recording to a JSON file, gzipped if the name ends in `.gz`."""
        data = self.to_json().encode()
        Path(path).write_bytes(gzip.compress(data, mtime=0) if Path(path).suffix == ".gz" else data)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file from `save` or `perdure export`, or raise `DefinitionError`."""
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
    """Export a run and its sub-agents, with their payloads and those of their conversation."""
    histories = [history async for _, history in histories_of(reader, run_id)]
    if not histories:
        raise not_found(run_id)
    started = histories[0].events[0].workflow_execution_started_event_attributes
    given = started.input.payloads[0]
    payloads = await blobs.dump(names.root_of(run_id))
    if scope := (await reader.decode(given, RunInput)).lineage.scope:
        payloads |= await blobs.dump(scope)
    # A scheduled run's input is filed under its schedule, and it is also handed the previous run's result.
    for each in (given, *started.last_completion_result.payloads):
        if each.external_payloads and (key := json.loads(each.data)["claimData"]["key"]) not in payloads:
            payloads[key] = await blobs.as_stored(key)
    return Recording(run_id, histories, payloads)


async def histories_of(reader: HistoryReader, run_id: str) -> AsyncIterator[tuple[str, WorkflowHistory]]:
    """Yield the Temporal run id and history of each retained execution of a run and its sub-agents."""
    waiting = [run_id]
    for workflow_id in waiting:
        for temporal_run, history in await _chain(reader, workflow_id):
            yield temporal_run, history
            started = (event.child_workflow_execution_started_event_attributes for event in history.events)
            waiting += filter(None, (child.workflow_execution.workflow_id for child in started))


async def _chain(reader: HistoryReader, run_id: str) -> list[tuple[str, WorkflowHistory]]:
    """A run's continue-as-new chain, oldest first. It is read backwards, as the oldest expire first."""
    chain = []
    with suppress(RunNotFoundError):
        temporal_run = (await reader.describe(run_id)).workflow_execution_info.execution.run_id
        while temporal_run:
            events = [event async for page in reader.pages(run_id, temporal_run) for event in page]
            chain.append((temporal_run, WorkflowHistory(run_id, events)))
            temporal_run = continued_from(events[0])
    return chain[::-1]
