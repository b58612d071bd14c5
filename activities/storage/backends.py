"""Where the payload store keeps its bytes. Calls block, and keys are already checked."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

_CREATE_TRIES = 5


class File(NamedTuple):
    """A file as it was listed. In a versioned bucket, each version and each delete marker is one."""

    key: str
    size: int
    modified: float
    """Seconds since the epoch, by the store's clock."""
    version: str = ""
    """Empty unless the store tells this write of the key from every other."""

    @property
    def name(self) -> str:
        return self.key.partition("/")[2]


class Backend(Protocol):
    """Files named `folder/name`. Reading an absent one raises `FileNotFoundError`."""

    location: str
    advice: str
    """What to check when a call fails."""

    def write(self, key: str, data: bytes) -> None: ...
    def read(self, key: str) -> bytes: ...
    def names(self, folder: str) -> list[str]: ...
    def rename(self, key: str, new_key: str) -> None: ...
    def remove(self, files: Sequence[File]) -> None: ...

    def scan(self, folder: str = "") -> Iterator[File]:
        """Everything that takes room in a folder, or in every folder, though it may not be readable."""

    def is_outage(self, error: Exception) -> bool:
        """Whether an error may pass with time, as a wrong setting does not."""


class Directory:
    """A local or mounted directory. A file appears whole, and is on disk when `write` returns."""

    advice = "Check that this user can read and write it, and that its disk is mounted and has room."

    def __init__(self, root: Path) -> None:
        self._root = root
        self.location = str(root)

    def write(self, key: str, data: bytes) -> None:
        path = self._root / key
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = _temporary_in(path.parent)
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

    def is_outage(self, error: Exception) -> bool:
        is_wrong = isinstance(error, PermissionError | NotADirectoryError | FileExistsError)
        return isinstance(error, OSError) and not is_wrong and error.errno != errno.EROFS

    def names(self, folder: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return os.listdir(self._root / folder)
        return []

    def rename(self, key: str, new_key: str) -> None:
        os.replace(self._root / key, self._root / new_key)

    def remove(self, files: Sequence[File]) -> None:
        for file in files:
            (self._root / file.key).unlink(missing_ok=True)
        for folder in {file.key.partition("/")[0] for file in files}:
            with contextlib.suppress(OSError):  # It is not empty.
                (self._root / folder).rmdir()

    def scan(self, folder: str = "") -> Iterator[File]:
        if not folder:
            for each in _entries(self._root):
                if each.is_dir(follow_symlinks=False) and os.access(each, os.R_OK | os.X_OK):
                    yield from self.scan(each.name)
            return
        for entry in _entries(self._root / folder):
            with contextlib.suppress(FileNotFoundError):
                if entry.is_file(follow_symlinks=False):
                    status = entry.stat()
                    yield File(f"{folder}/{entry.name}", status.st_size, status.st_mtime)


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

    def is_outage(self, error: Exception) -> bool:
        return False

    def names(self, folder: str) -> list[str]:
        return [key.partition("/")[2] for key in tuple(self._files) if key.startswith(f"{folder}/")]

    def rename(self, key: str, new_key: str) -> None:
        self._files[new_key] = self.read(key)
        del self._files[key]

    def remove(self, files: Sequence[File]) -> None:
        for file in files:
            self._files.pop(file.key, None)

    def scan(self, folder: str = "") -> Iterator[File]:
        for key, data in tuple(self._files.items()):
            if folder in ("", key.partition("/")[0]):
                yield File(key, len(data), 0)


def _temporary_in(folder: Path) -> tuple[int, str]:
    """Create a temporary file, and its folder, which another process may remove while it is empty."""
    for _ in range(_CREATE_TRIES - 1):
        with contextlib.suppress(FileNotFoundError):
            return tempfile.mkstemp(dir=folder, prefix=".")
        with contextlib.suppress(FileExistsError):
            folder.mkdir(mode=0o700)
    return tempfile.mkstemp(dir=folder, prefix=".")


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        return list(entries)
    return []


def _sync(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
