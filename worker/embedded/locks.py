"""File locks that end with their process, and that no child of it inherits by accident."""

import os
import time
from pathlib import Path
from typing import Self

from perdure.core.errors import ConfigurationError

POLL_SECONDS = 0.01

_open: set["Lock"] = set()


class Lock:
    """One handle on a lock file. Two handles exclude each other, even in one process."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        _open.add(self)

    def take(self, *, shared: bool) -> bool:
        """Take the lock if that needs no waiting."""
        import fcntl  # Absent on Windows, where this module is still imported.

        try:
            fcntl.flock(self.descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def wait(self, *, shared: bool, seconds: float = 30) -> None:
        """Take the lock, or raise `ConfigurationError` if its holder seems stuck."""
        deadline = time.monotonic() + seconds
        while not self.take(shared=shared):
            if time.monotonic() > deadline:
                raise ConfigurationError(
                    f"Another process has held {self._path} for {seconds:.0f} s. "
                    "If it is suspended, resume or end it."
                )
            time.sleep(POLL_SECONDS)

    def close(self) -> None:
        """Close this handle. A child process that was passed the descriptor keeps the lock."""
        try:
            _open.remove(self)
        except KeyError:
            return
        os.close(self.descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def is_held(path: Path) -> bool:
    """Say whether some process holds the lock exclusively."""
    with Lock(path) as probe:
        return not probe.take(shared=True)


def _drop_inherited() -> None:
    for lock in tuple(_open):
        lock.close()


if os.name == "posix":
    os.register_at_fork(after_in_child=_drop_inherited)
