"""Keep the applications that share a namespace apart.

The first application to use an agent's name, or a task queue, claims it. Another one that has set
`PERDURE_APP` gets `name@app` in its place, and any other is refused. A claim is a workflow that never
closes. Its type holds the owner's name, which is then readable whatever keys encrypt the payloads.
"""

from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from temporalio.client import Client
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from perdure.core import names
from perdure.core.errors import ConfigurationError
from perdure.sdk.history.reader import RPC_TIMEOUT, HistoryReader, refused
from perdure.sdk.parts.project import is_same_project

Kind = Literal["agent", "task queue"]


class Scoped(NamedTuple):
    """The name that an application uses in Temporal for an agent or a task queue, and that application."""

    name: str
    app: str


class Claims:
    """One runtime's view of the claims. `app` is its `PERDURE_APP`, or empty if that is unset."""

    def __init__(self, client: Client, app: str) -> None:
        self.app = app
        self._client, self._reader = client, HistoryReader(client)
        self._owners: dict[tuple[Kind, str], str] = {}
        self._held: dict[tuple[Kind, str], Scoped] = {}

    def held(self, kind: Kind, name: str) -> Scoped | None:
        """What an earlier `claim` returned."""
        return self._held.get((kind, name))

    async def claim(self, kind: Kind, name: str, project: str, local_root: Path | None = None) -> Scoped:
        """Claim a name for this application, which is `project` unless `PERDURE_APP` is set.

        Raises `ConfigurationError` if another has it, and this one was not named on purpose.
        """
        if held := self.held(kind, name):
            return held
        while not (owner := await self.owner(kind, name)):
            await self._record(kind, name, self.app or project)
        if not (self.app or is_same_project(owner, project, local_root)):
            raise ConfigurationError(
                f"The {kind} {name!r} belongs to the application {owner!r} in this Temporal namespace, and "
                f"this is {project!r}. If they are one application, set PERDURE_APP={owner}. If not, set "
                f"PERDURE_APP={project}, which keeps their runs, conversations and keys apart."
            )
        return self._held.setdefault((kind, name), await self.find(kind, name))

    async def find(self, kind: Kind, name: str) -> Scoped:
        """The name under which this application would find something. Nothing is claimed."""
        owner = await self.owner(kind, name)
        is_taken = self.app and owner not in ("", self.app)
        return Scoped(f"{name}@{self.app}" if is_taken else name, self.app or owner)

    async def owner(self, kind: Kind, name: str) -> str:
        """The application that has claimed a name, or an empty string."""
        if (kind, name) not in self._owners:
            if not (info := await self._reader.info_if_open(names.claim_id(kind, name))):
                return ""
            self._owners[kind, name] = info.type.name.removeprefix(names.CLAIM_WORKFLOW_PREFIX)
        return self._owners[kind, name]

    async def _record(self, kind: Kind, name: str, app: str) -> None:
        try:
            with suppress(WorkflowAlreadyStartedError):
                await self._client.start_workflow(
                    names.CLAIM_WORKFLOW_PREFIX + app,
                    id=names.claim_id(kind, name),
                    task_queue=names.CATALOG_QUEUE,
                    rpc_timeout=RPC_TIMEOUT,
                )
                self._owners[kind, name] = app
        except RPCError as error:
            raise refused(self._client, error) from None
