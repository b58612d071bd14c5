"""The catalog of served and deployed agents, kept in Temporal so that any process can find them.

Each entry is the input of a workflow on a task queue that nobody polls. That workflow never closes, so
the namespace's retention period never removes it. A served agent's entry lists its recent versions, and
readers get the newest that has a live worker.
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
from perdure.core.errors import DefinitionError, RunNotFoundError, UnreadableError
from perdure.sdk.client import presence
from perdure.sdk.client.claims import Claims
from perdure.sdk.history.listing import listed
from perdure.sdk.history.reader import RPC_TIMEOUT, HistoryReader, refused

Source = Literal["served", "deployed"]

_POLLED_WITHIN_SECONDS = 75
"""A long poll lasts a minute, so a live worker has started one within this time."""
_VERSIONS_KEPT = 10


class Entry(Frozen):
    """An agent that can be started by name: its definition, and the task queue for its runs."""

    definition: AgentDef
    queue: str
    source: Source = "served"
    config: JsonObject = {}
    """The configuration from which a deployed agent was built."""
    app: str = ""
    """The application that serves it."""


class _Version(Entry):
    """An entry as one release of an application serves it. A deployed agent's has no id."""

    id: str = ""
    since: datetime = datetime.fromtimestamp(0, UTC)
    """When a worker first served it."""

    @property
    def entry(self) -> Entry:
        return Entry.model_construct(**{name: getattr(self, name) for name in Entry.model_fields})


class _Record(_Version):
    """What Temporal holds: the newest version, which is all that earlier releases read, and the rest."""

    older: tuple[_Version, ...] = ()
    keys: tuple[str, ...] | None = None
    """Check values of the encryption keys that the latest worker to start holds. None if unknown."""

    @property
    def versions(self) -> list[_Version]:
        """Newest first."""
        return [_Version(**dict(self.entry), id=self.id, since=self.since), *self.older]


class Catalog:
    """Reads and writes catalog entries, and caches them until they change.

    `keys` are the check values of this runtime's encryption keys.
    """

    def __init__(
        self, client: Client, claims: Claims, keyring: Keyring | None, keys: tuple[str, ...] | None
    ) -> None:
        self._client, self._reader, self._keyring = client, HistoryReader(client), keyring
        self._claims, self.keys = claims, keys
        self._read: dict[str, tuple[str, _Record]] = {}
        """Cached `(fingerprint, record)` pairs, by workflow id."""
        self._own: dict[str, _Version] = {}
        """The versions that this runtime serves, by workflow id."""

    async def publish(self, entry: Entry) -> None:
        """Add a deployed agent, replacing any with the same name."""
        await self._write(await self._claimed_id(entry), _Record(**dict(entry)))

    async def add_version(self, entry: Entry) -> str:
        """Add a version of a served agent, and return its id. One that is known keeps its place."""
        workflow_id = await self._claimed_id(entry)
        known = await self._known_versions(workflow_id)
        entry = Entry.model_validate_json(entry.encoded())  # As it will be when it is read back.
        since = max([datetime.now(UTC), *(each.since + timedelta(microseconds=1) for each in known)])
        new = _Version(**dict(entry), id=digest(workflow_id, self._fingerprint(entry)), since=since)
        own = self._own[workflow_id] = _equal_in(known, new) or new
        await self._write_versions(workflow_id, known if own in known else await self._with(known, own))
        return own.id

    async def restore_version(self, name: str) -> str:
        """Put back the version that this runtime added, if another writer has dropped it. Returns its id."""
        workflow_id = await self._id("served", name)
        known, own = await self._known_versions(workflow_id), self._own[workflow_id]
        if listed_as := _equal_in(known, own):
            return listed_as.id
        if own in (versions := await self._with(known, own)):
            await self._write_versions(workflow_id, versions)
        return own.id

    async def workers_keys(self, name: str, queue: str) -> tuple[str, ...] | None:
        """The check values of the keys of the workers that serve an agent on a queue. None if unknown."""
        record = await self._record(await self._id("served", name))
        return record.keys if record and any(each.queue == queue for each in record.versions) else None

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
        if not (record := await self._record(workflow_id)):
            return None
        versions = record.versions
        return versions[await presence.first_live(self._reader, [each.id for each in versions])].entry

    async def _record(self, workflow_id: str) -> _Record | None:
        if not (fingerprint := await self._reader.memo_if_open(workflow_id, names.DIGEST_MEMO, str)):
            return None
        if (kept := self._read.get(workflow_id)) and kept[0] == fingerprint:
            return kept[1]
        with suppress(RunNotFoundError):
            started = (
                await self._reader.first_event(workflow_id)
            ).workflow_execution_started_event_attributes
            record = await self._reader.decode(started.input.payloads[0], _Record)
            self._read[workflow_id] = (fingerprint, record)
            return record
        return None

    async def _claimed_id(self, entry: Entry) -> str:
        if app := self._claims.app:
            await self._claims.claim("agent", entry.definition.name, app)
        return await self._id(entry.source, entry.definition.name)

    async def _known_versions(self, workflow_id: str) -> list[_Version]:
        """The versions to keep beside a new one. An entry under a retired key, or with no id, is replaced."""
        with suppress(UnreadableError) if self._keyring else nullcontext():
            if record := await self._record(workflow_id):
                return [each for each in record.versions if each.id]
        return []

    async def _with(self, known: list[_Version], own: _Version) -> list[_Version]:
        """The versions with one more. Of too many, the oldest with no worker goes, or else the oldest."""
        versions = sorted([*known, own], key=lambda each: each.since, reverse=True)
        if len(versions) > _VERSIONS_KEPT:
            live = await presence.liveness(self._reader, [each.id for each in known])
            dead = [each for each, is_live in zip(known, live, strict=True) if not is_live]
            versions.remove((dead or versions)[-1])
        return versions

    async def _write_versions(self, workflow_id: str, versions: list[_Version]) -> None:
        await self._write(
            workflow_id, _Record(**dict(versions[0]), older=tuple(versions[1:]), keys=self.keys)
        )

    async def _write(self, workflow_id: str, record: _Record) -> None:
        fingerprint, current = self._fingerprint(record), None
        with suppress(UnreadableError) if self._keyring else nullcontext():
            current = await self._reader.memo_if_open(workflow_id, names.DIGEST_MEMO, str)
        if current != fingerprint:
            try:
                await self._client.start_workflow(
                    names.CATALOG_WORKFLOW,
                    record,
                    id=workflow_id,
                    task_queue=names.CATALOG_QUEUE,
                    id_conflict_policy=WorkflowIDConflictPolicy.TERMINATE_EXISTING,
                    memo={names.DIGEST_MEMO: fingerprint},
                    rpc_timeout=RPC_TIMEOUT,
                )
            except RPCError as error:
                raise refused(self._client, error) from None
        self._read[workflow_id] = (fingerprint, record)

    def _fingerprint(self, entry: Entry) -> str:
        # Rotating the encryption key changes the fingerprint, so the entry is rewritten under the new key.
        encoded = entry.encoded()
        return self._keyring.fingerprint(encoded) if self._keyring else digest(encoded.decode())


def _equal_in(versions: Sequence[_Version], wanted: _Version) -> _Version | None:
    return next((each for each in versions if each.entry.encoded() == wanted.entry.encoded()), None)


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
