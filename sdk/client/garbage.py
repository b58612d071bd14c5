"""Remove the folders of the payload store that nothing refers to.

Lost data is worse than wasted room, so a folder goes only if all of this holds: this namespace has marked
it, nothing was written to it lately, nothing in Temporal's lists refers to it, and Temporal, asked by id,
says that its workflow does not exist. Any doubt keeps the folder, or stops before anything is removed.
"""

import time
from collections import Counter
from contextlib import suppress
from datetime import timedelta

from temporalio.api.enums.v1 import ArchivalState
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, DescribeNamespaceResponse
from temporalio.client import Client

from perdure.activities.storage.backends import File
from perdure.activities.storage.blobs import Blobs
from perdure.activities.storage.folders import MARK_SECONDS, Folder, folder_name, readable
from perdure.core import names
from perdure.core.base import Frozen
from perdure.core.errors import ConfigurationError
from perdure.sdk.client.references import for_each
from perdure.sdk.client.unused import unused_among
from perdure.sdk.history.listing import listed
from perdure.sdk.history.reader import HistoryReader

LEAST_AGE = timedelta(seconds=2 * MARK_SECONDS)
"""A folder that a writer is using has a younger mark than this."""

_REMOVALS_AT_ONCE = 16


class GarbageReport(Frozen):
    """What `gc` removed from the payload store, or would have in a dry run, and why it kept the rest."""

    removed: tuple[str, ...] = ()
    """The names of the folders that nothing referred to."""
    files: int = 0
    """The payloads in them, and the temporary files of writes that never finished."""
    bytes: int = 0
    """The room that those files took."""
    in_use: int = 0
    """How many folders were kept because something refers to them."""
    recent: int = 0
    """How many were kept because they were written to within `older_than`."""
    foreign: int = 0
    """How many were kept because another namespace has written to them."""
    unmarked: int = 0
    """How many were kept only because they do not say which namespace wrote them."""


async def collect(
    client: Client,
    blobs: Blobs,
    older_than: timedelta,
    *,
    dry_run: bool = False,
    unmarked: bool = False,
    agent: str = "",
) -> GarbageReport:
    """Implement `AsyncAgentRuntime.gc`. With `agent`, only folders that are named after it are looked at."""
    reader, cutoff = HistoryReader(client), time.time() - older_than.total_seconds()
    _refuse_if_archived(namespace := await _describe_namespace(reader))
    blobs.folders.namespace = ours = namespace.namespace_info.id
    start = readable(names.run_id_for(agent, "")) if agent else ""
    folders = {folder.name: folder for folder in await blobs.scan() if folder.name.startswith(start)}
    if unmarked:
        await _refuse_unless_alone(reader, blobs, list(folders.values()))

    kept: dict[str, str] = {}  # For each folder that stays, the field of the report that counts it.
    for name, folder in folders.items():
        if folder.namespaces and ours not in folder.namespaces:
            kept[name] = "foreign"
        elif max(file.modified for file in folder.files) > cutoff:
            kept[name] = "recent"
    old = [folder for name, folder in folders.items() if name not in kept]
    unused = await unused_among(reader, blobs, old, cutoff)
    kept |= dict.fromkeys({folder.name for folder in old} - {folder.name for folder in unused}, "in_use")

    async def discard(folder: Folder) -> None:
        if not (folder.namespaces or unmarked):
            kept[folder.name] = "unmarked"
        elif blobs.folders.others_in(folder):
            kept[folder.name] = "foreign"
            if not dry_run:
                await blobs.discard(folder)
        elif not (dry_run or await blobs.discard(folder)):
            kept[folder.name] = "recent"

    await for_each(unused, discard, _REMOVALS_AT_ONCE)
    stale = [file for name in kept for file in folders[name].temporary if file.modified <= cutoff]
    if not dry_run:
        await blobs.remove(stale)
    removed = sorted(folders.keys() - kept.keys())
    files: list[File] = [
        *stale,
        *(f for name in removed for f in folders[name].blobs + folders[name].temporary),
    ]
    size = sum(file.size for file in files)
    return GarbageReport(removed=tuple(removed), files=len(files), bytes=size, **Counter(kept.values()))


async def mark_writes(client: Client, blobs: Blobs) -> None:
    """Have a store mark the folders that it writes to as this namespace's, if the client may see its id."""
    with suppress(ConfigurationError):
        blobs.folders.namespace = (await _describe_namespace(HistoryReader(client))).namespace_info.id


async def _describe_namespace(reader: HistoryReader) -> DescribeNamespaceResponse:
    """Describe the client's namespace. Its id, unlike its name, is that of no other namespace anywhere."""
    request = DescribeNamespaceRequest(namespace=reader.client.namespace)
    return await reader.ask("", reader.client.workflow_service.describe_namespace, request)


def _refuse_if_archived(namespace: DescribeNamespaceResponse) -> None:
    if namespace.config.history_archival_state == ArchivalState.ARCHIVAL_STATE_ENABLED:
        raise ConfigurationError(
            f"The namespace {namespace.namespace_info.name!r} archives histories, and an archived history "
            "refers to its files for ever. Delete runs by id with `perdure delete`, or turn archival off."
        )


async def _refuse_unless_alone(reader: HistoryReader, blobs: Blobs, folders: list[Folder]) -> None:
    """Raise if there is a sign that unmarked folders could be another namespace's."""
    if other := next((min(others) for others in map(blobs.folders.others_in, folders) if others), ""):
        raise ConfigurationError(
            f"The namespace with the id {other} also uses the payload store {blobs.location}, so unmarked "
            "folders may be its own. Check TEMPORAL_ADDRESS and TEMPORAL_NAMESPACE, or leave `unmarked` out."
        )
    if not folders or any(folder.namespaces for folder in folders):
        return
    present = {folder.name for folder in folders}
    async for info in listed(reader, ""):
        if folder_name(names.root_of(info.execution.workflow_id)) in present:
            return
    raise ConfigurationError(
        f"Nothing shows that the namespace {reader.client.namespace!r} has ever used the payload store "
        f"{blobs.location}. Check TEMPORAL_ADDRESS, TEMPORAL_NAMESPACE and PERDURE_PAYLOAD_STORE."
    )
