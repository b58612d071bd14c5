"""Tell one payload store from another, whatever path or URL leads to it. Calls block.

A store's id is the name of an empty file in it. Processes that find none at the same moment each add one,
so a store may have several, and any of them identifies it. Ids sort by age and are never removed.
"""

import re
import secrets
import threading
import time

from perdure.activities.storage.backends import Backend

FOLDER = ".store-id"

_ID = re.compile(r"[0-9a-f]{24}")


class Identity:
    """The id of the store that this process uses."""

    def __init__(self, backend: Backend) -> None:
        self.known = ""
        """Empty until `confirm` has found an id."""
        self._backend = backend
        self._creating = threading.Lock()

    def ids(self) -> list[str]:
        """The ids that the store holds now, oldest first."""
        return sorted(filter(_ID.fullmatch, self._backend.names(FOLDER)))

    def confirm(self, *, create: bool) -> None:
        """Raise `OSError` if this is no longer the store that it was. With `create`, give a new one an id.

        An older id is accepted: the process began on an empty mount point, and the real store is back.
        """
        known = self.known
        try:
            ids = self.ids()
        except PermissionError:  # Another user made the id, which must not close the store to this one.
            return
        if known and not (ids and ids[0] <= known):
            raise OSError(
                f"its id file {FOLDER}/{known} is gone, as when a disk is unmounted. If the store was "
                "emptied or replaced on purpose, restart this process"
            )
        if ids:
            self.known = ids[0]
        elif create:
            with self._creating:
                if not self.known:
                    new = f"{time.time_ns():016x}{secrets.token_hex(4)}"
                    self._backend.write(f"{FOLDER}/{new}", b"")
                    self.known = new
