"""Keep a worker from joining live workers of its agent that have other encryption keys or another store.

Each would fail the tasks that the other wrote. A worker with the wrong key cannot read the catalog, so
workers show their setup through `presence`, in clear. A setup holds hashes and ids, and no secret.
"""

from contextlib import suppress

from pydantic import ValidationError
from temporalio.client import Client

from perdure.activities.attempts import logger
from perdure.activities.storage.blobs import Blobs
from perdure.core.base import Frozen, digest, printable
from perdure.core.errors import ConfigurationError, StoreError
from perdure.sdk.client import presence
from perdure.sdk.client.placement import Placement
from perdure.sdk.history.reader import HistoryReader

_CHECK_DIGITS = 8
"""How much of a key's check value is shown, since Temporal limits the length of a poller's name."""


class _Setup(Frozen):
    queue: str
    """A hash of the agent's task queue."""
    keys: tuple[str, ...] | None = None
    """Check values of the encryption keys, in order. None with a codec of the user's."""
    store: str = ""
    """The payload store's id, if the store has answered."""


class Peers:
    """Compares one runtime with other workers. `keys` are the check values of its encryption keys."""

    def __init__(self, client: Client, blobs: Blobs, keys: tuple[str, ...] | None) -> None:
        self._reader, self._blobs = HistoryReader(client), blobs
        self._keys = keys and tuple(check[:_CHECK_DIGITS] for check in keys)

    async def require_alike(self, placed: Placement, *, on_any_queue: bool) -> None:
        """Raise `ConfigurationError` if this runtime and a live worker of an agent cannot share its runs."""
        live = await self._live(placed)
        peers = [(who, setup) for who, setup in live if on_any_queue or setup.queue == digest(placed.queue)]
        for who, setup in peers:
            if problem := _key_problem(self._keys, setup.keys):
                raise _refusal(placed, who, problem)
        if not (stores := {setup.store: who for who, setup in peers if setup.store}):
            return
        try:
            ids = await self._blobs.ids()
        except StoreError as error:
            logger.warning("This worker's store was not compared with the other workers'. %s", error)
            return
        if others := stores.keys() - ids:
            problem = (
                f"uses another payload store than {self._blobs.location}. Give this process the same "
                "PERDURE_PAYLOAD_STORE, and check that it is mounted. If the store was emptied or replaced "
                "on purpose, stop the agent's workers first."
            )
            raise _refusal(placed, stores[min(others)], problem)

    async def show(self, placed: Placement, shown_by: presence.Presence) -> None:
        """Show this runtime's setup to the agent's later workers."""

        def setup(store: str) -> str:
            return _Setup(queue=digest(placed.queue), keys=self._keys, store=store).encoded().decode()

        async def renew() -> str:
            return setup(await self._blobs.identify())

        store = ""
        if self._blobs.is_directory:  # A bucket is slow to give its first answer, which `renew` waits for.
            with suppress(StoreError):
                store = await self._blobs.identify()
        await shown_by.show_note(_subject(placed), setup(store), renew)

    async def _live(self, placed: Placement) -> list[tuple[str, _Setup]]:
        found = []
        with suppress(ConfigurationError):  # These credentials may not describe task queues.
            for who, note in await presence.live_notes(self._reader, _subject(placed)):
                with suppress(ValidationError):
                    found.append((who, _Setup.model_validate_json(note)))
        return found


def _subject(placed: Placement) -> str:
    return digest("setup", placed.scoped_name)


def _key_problem(own: tuple[str, ...] | None, theirs: tuple[str, ...] | None) -> str:
    if own is None or theirs is None:
        return ""
    if own and not theirs:
        return (
            "has no encryption key, and could not read what this process writes. Unset "
            "PERDURE_ENCRYPTION_KEYS here or, to turn encryption on, stop the agent's workers first."
        )
    if theirs and theirs[0] not in own:
        cause = "encrypts with a key that this process lacks"
    elif own and own[0] not in theirs:
        cause = "lacks the key that this process encrypts with"
    else:
        return ""
    return (
        f"{cause}. Give this process the same PERDURE_ENCRYPTION_KEYS. To change keys, deploy OLD,NEW "
        "everywhere and then NEW,OLD, or stop the agent's workers first."
    )


def _refusal(placed: Placement, who: str, problem: str) -> ConfigurationError:
    return ConfigurationError(
        f"This process cannot be a worker of {placed.definition.name!r}: a live one ({printable(who)}) "
        f"{problem} A worker that was killed counts as live for {presence.LIVE.seconds} s."
    )
