"""The catalog of served and deployed agents, kept in Temporal so that any process can find them.

Each entry is the input of a workflow on a task queue that nobody polls. That workflow never closes, so
the namespace's retention period never removes it.
"""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from datetime import UTC, datetime, timedelta
from typing import Literal

from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError

from perdure.activities.attempts import logger
from perdure.activities.storage.keyring import Keyring
from perdure.activities.tools.python.fingerprints import PLAIN
from perdure.core import names
from perdure.core.base import Frozen, JsonObject, digest
from perdure.core.definitions import AgentDef, ToolDef, functions_in, on_queue, without
from perdure.core.errors import DefinitionError, UnreadableError
from perdure.sdk.client.claims import Claims
from perdure.sdk.history.listing import listed
from perdure.sdk.history.reader import RPC_TIMEOUT, HistoryReader, refused

Source = Literal["served", "deployed"]

_POLLED_WITHIN_SECONDS = 75
"""A long poll lasts a minute, so a live worker has started one within this time."""


class Entry(Frozen):
    """An agent that can be started by name: its definition, and the task queue for its runs."""

    definition: AgentDef
    queue: str
    source: Source = "served"
    config: JsonObject = {}
    """The configuration from which a deployed agent was built."""
    app: str = ""
    """The application that serves it."""


class Catalog:
    """Reads and writes catalog entries, and caches them until they change."""

    def __init__(self, client: Client, claims: Claims, keyring: Keyring | None = None) -> None:
        self._client, self._reader, self._keyring = client, HistoryReader(client), keyring
        self._claims = claims
        self._read: dict[str, tuple[str, Entry]] = {}
        """Cached `(fingerprint, entry)` pairs, by workflow id."""

    async def publish(self, entry: Entry) -> None:
        """Add an entry, replacing any with the same name and source."""
        if app := self._claims.app:
            await self._claims.claim("agent", entry.definition.name, app)
        workflow_id = await self._id(entry.source, entry.definition.name)
        # Rotating the encryption key changes the fingerprint, so the entry is rewritten under the new key.
        encoded, current = entry.encoded(), None
        fingerprint = self._keyring.fingerprint(encoded) if self._keyring else digest(encoded.decode())
        with suppress(UnreadableError) if self._keyring else nullcontext():
            current = await self._reader.memo_if_open(workflow_id, names.DIGEST_MEMO, str)
        if current != fingerprint:
            try:
                await self._client.start_workflow(
                    names.CATALOG_WORKFLOW,
                    entry,
                    id=workflow_id,
                    task_queue=names.CATALOG_QUEUE,
                    id_conflict_policy=WorkflowIDConflictPolicy.TERMINATE_EXISTING,
                    memo={names.DIGEST_MEMO: fingerprint},
                    rpc_timeout=RPC_TIMEOUT,
                )
            except RPCError as error:
                raise refused(self._client, error) from None
        self._read[workflow_id] = (fingerprint, entry)

    async def get(self, name: str, sources: Sequence[Source] = ("served", "deployed")) -> Entry | None:
        """The agent's entry from the first of `sources` that has one, or None."""
        for source in sources:
            if entry := await self._entry(await self._id(source, name)):
                return entry
        return None

    async def entries(self) -> list[Entry]:
        """Every entry that `get` would find. One that cannot be decoded is left out, with a warning."""
        query = f"WorkflowType = '{names.CATALOG_WORKFLOW}' AND ExecutionStatus = 'Running'"
        # Temporal's visibility list lags, so entries that this process has seen are looked up too.
        ids = {info.execution.workflow_id async for info in listed(self._reader, query)} | self._read.keys()
        return list(filter(None, await asyncio.gather(*map(self._readable, sorted(ids)))))

    async def is_polled(self, queue: str) -> bool:
        """Whether a worker has recently polled this task queue."""
        since = datetime.now(UTC) - timedelta(seconds=_POLLED_WITHIN_SECONDS)
        return await self._reader.is_polled(queue, since)

    async def with_workers(self, entries: Sequence[Entry]) -> list[tuple[Entry, bool]]:
        """Each entry, and whether a worker is up on its queue."""
        queues = list({entry.queue for entry in entries})
        polled = dict(zip(queues, await asyncio.gather(*map(self.is_polled, queues)), strict=True))
        return [(entry, polled[entry.queue]) for entry in entries]

    async def served(self) -> tuple[list[Entry], list[Entry]]:
        """The served agents as two lists: those with a live worker, and those without."""
        pairs = await self.with_workers([entry for entry in await self.entries() if entry.source == "served"])
        return [entry for entry, is_up in pairs if is_up], [entry for entry, is_up in pairs if not is_up]

    async def _id(self, source: Source, name: str) -> str:
        scoped = (await self._claims.find("agent", name)).name if self._claims.app else name
        return names.catalog_id(source, scoped)

    async def _readable(self, workflow_id: str) -> Entry | None:
        try:
            entry = await self._entry(workflow_id)
            is_ours = entry and workflow_id == await self._id(entry.source, entry.definition.name)
            return entry if is_ours else None
        except UnreadableError as error:
            logger.warning("Left out %s: %s", workflow_id, error)
            return None

    async def _entry(self, workflow_id: str) -> Entry | None:
        if not (fingerprint := await self._reader.memo_if_open(workflow_id, names.DIGEST_MEMO, str)):
            return None
        if (kept := self._read.get(workflow_id)) and kept[0] == fingerprint:
            return kept[1]
        async for page in self._reader.pages(workflow_id, maximum_page_size=1):
            stored = page[0].workflow_execution_started_event_attributes.input.payloads[0]
            entry = await self._reader.decode(stored, Entry)
            self._read[workflow_id] = (fingerprint, entry)
            return entry
        return None


def served_tool(name: str, *groups: Sequence[Entry]) -> ToolDef:
    """Resolve `name` or `agent.name` to a served tool, pinned to the task queue that serves it.

    The first group with a match wins. An unknown or ambiguous name raises `DefinitionError`.
    """
    known: set[str] = set()
    for entries in groups:
        offers = [
            (agent.name, tool, entry.queue)
            for entry in entries
            for agent in entry.definition.walk()
            for tool in (*agent.tools, *agent.toolsets)
        ]
        known.update(tool.name for _, tool, _ in offers)
        found = [offer for offer in offers if name in (offer[1].name, f"{offer[0]}.{offer[1].name}")]
        if len({tool.encoded() for _, tool, _ in found}) > 1:
            choices = ", ".join(sorted({f"{owner}.{tool.name}" for owner, tool, _ in found}))
            raise DefinitionError(
                f"`tools` names {name!r}, and workers serve several. Write one of: {choices}."
            )
        if found:
            return on_queue(without(found[0][1], "credentials"), found[0][2])
    served = (
        f"Workers serve: {', '.join(sorted(known))[:1000]}." if known else "Start one with `perdure worker`."
    )
    raise DefinitionError(f"`tools` names {name[:100]!r}, which no worker serves. {served}")


def queue_with_functions(definition: AgentDef, entries: Sequence[Entry]) -> str | None:
    """The task queue of a served agent that has every function in `definition`, or None.

    Only plain functions qualify. A closure, a bound method or a model object holds values of its own, so
    another agent's cannot replace it.
    """

    def variants(agent: AgentDef) -> dict[tuple[str, str], str]:
        own = (f for f in functions_in(agent) if f.kind != "builtin" and not f.task_queue)
        return {(f.name, f.origin): f.variant for f in own}

    needed = variants(definition)
    if not needed or not all(variant.startswith(PLAIN) for variant in needed.values()):
        return None
    return next((e.queue for e in entries if needed.keys() <= variants(e.definition).keys()), None)
