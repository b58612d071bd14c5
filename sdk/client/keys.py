"""Refuse to write what an agent's workers could not decrypt.

A workflow that is sent such a payload cannot go on, and holds up everything that waits for it.
"""

import hmac
from collections.abc import Callable

from cachetools import TTLCache
from temporalio.client import Client

from perdure.activities.storage.keyring import parse_keys
from perdure.core.errors import ConfigurationError, UnreadableError
from perdure.sdk.client.catalog import Catalog
from perdure.worker.settings import Settings

_TRUSTED_SECONDS = 5


def key_checks(client: Client, settings: Settings) -> tuple[str, ...] | None:
    """A check value for each of a runtime's keys, in order. None if it uses a codec of the user's."""
    if not settings.encryption_keys:
        return None if client.data_converter.payload_codec else ()
    keys = parse_keys(settings.encryption_keys.get_secret_value())
    return tuple(
        hmac.digest(key, f"check {name}".encode(), "sha256").hex()[:16] for name, key in keys.items()
    )


class WorkerKeys:
    """Compares a runtime's keys with those that an agent's workers have published in the catalog.

    `polls` says whether the runtime is itself a worker of a task queue.
    """

    def __init__(self, catalog: Catalog, polls: Callable[[str], bool]) -> None:
        self._catalog, self._polls = catalog, polls
        self._passed: TTLCache[tuple[str, str], bool] = TTLCache(10_000, _TRUSTED_SECONDS)

    async def require(self, agent: str, queue: str) -> None:
        """Raise `ConfigurationError` if the workers that serve an agent on this queue use other keys."""
        if (agent, queue) in self._passed or self._polls(queue):
            return
        try:
            own, theirs = self._catalog.keys, await self._catalog.workers_keys(agent, queue)
        except UnreadableError as error:
            raise UnreadableError(
                f"The workers of {agent!r} use a key that this process lacks, so nothing was sent. {error}"
            ) from None
        if own and theirs is not None and own[0] not in theirs:
            raise ConfigurationError(
                f"The workers of {agent!r} lack the key that this process encrypts with, so nothing was "
                "sent. Give this process their PERDURE_ENCRYPTION_KEYS, or restart them with that key added."
            )
        self._passed[agent, queue] = True
