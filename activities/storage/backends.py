"""Where the payload store keeps its bytes. Calls block, and keys are already checked."""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol


class Backend(Protocol):
    """Files named `folder/name`. Reading an absent one raises `FileNotFoundError`."""

    location: str
    advice: str
    """What to check when a call fails."""

    def write(self, key: str, data: bytes) -> None: ...
    def read(self, key: str) -> bytes: ...
    def names(self, folder: str) -> list[str]: ...
    def remove(self, folder: str) -> None: ...


class Directory:
    """A local or mounted directory. A file appears whole, and is on disk when `write` returns."""

    advice = "Check that this user can read and write it, and that its disk is mounted and has room."

    def __init__(self, root: Path) -> None:
        self._root = root
        self.location = str(root)

    def write(self, key: str, data: bytes) -> None:
        path = self._root / key
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".")
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(descriptor)
            os.replace(temporary, path)
        except OSError:
            Path(temporary).unlink(missing_ok=True)
            raise
        _sync(path.parent)
        _sync(self._root)

    def read(self, key: str) -> bytes:
        return (self._root / key).read_bytes()

    def names(self, folder: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return os.listdir(self._root / folder)
        return []

    def remove(self, folder: str) -> None:
        for name in self.names(folder):
            (self._root / folder / name).unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            (self._root / folder).rmdir()


class Memory:
    """The files that came with an exported history."""

    location = "in the exported history"
    advice = "Export the run again."

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = dict(files)

    def write(self, key: str, data: bytes) -> None:
        self._files[key] = data

    def read(self, key: str) -> bytes:
        if key not in self._files:
            raise FileNotFoundError(key)
        return self._files[key]

    def names(self, folder: str) -> list[str]:
        return [key.partition("/")[2] for key in tuple(self._files) if key.startswith(f"{folder}/")]

    def remove(self, folder: str) -> None:
        for name in self.names(folder):
            self._files.pop(f"{folder}/{name}", None)


def _sync(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
