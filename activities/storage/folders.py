"""The payload store's folders: their names, whose they are, and how they are removed. Calls block.

A folder holds the blobs of one scope, and a mark for each Temporal namespace that has written to it.
Namespaces may share a store, and even a folder, so only the last to have a mark there removes its blobs.
"""

import logging
import re
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass

from cachetools import TTLCache

from perdure.activities.storage.backends import Backend, File
from perdure.core.base import digest

SET_ASIDE = ".aside"
"""Ends the name of a blob that is about to be removed. It can still be read."""
MARK_SECONDS = 300
"""A writer renews its mark unless it did so within this time."""

_MARK, _NOTE = ".namespace-", ".note-"
_FOLDER = re.compile(r"[A-Za-z0-9_-]{0,80}-[0-9a-f]{16}")
_BLOB = re.compile(rf"[0-9a-f]{{64}}({re.escape(SET_ASIDE)})?")
_TEMPORARY = re.compile(r"\.[a-z0-9_]{8}")
_TIME_OF_DAY = re.compile(r"(?<=T\d\d)_(\d\d)_(?=\d\dZ$)")

_log = logging.getLogger("perdure")


def folder_name(scope: str) -> str:
    """The name of a scope's folder. Its hash keeps scopes apart that read alike."""
    return f"{readable(scope)}-{digest(scope)}"


def readable(scope: str) -> str:
    """How the name of a scope's folder begins."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", scope)[:80]


@dataclass(frozen=True)
class Folder:
    """A folder as it was listed, without any file that Perdure did not write."""

    name: str
    files: list[File]

    @property
    def blobs(self) -> list[File]:
        return [file for file in self.files if _BLOB.fullmatch(file.name)]

    @property
    def temporary(self) -> list[File]:
        """The files of writes that have not finished, and perhaps never will."""
        return [file for file in self.files if _TEMPORARY.fullmatch(file.name)]

    @property
    def namespaces(self) -> set[str]:
        """The ids of the namespaces that have a mark here."""
        return {file.name.removeprefix(_MARK) for file in self.files if file.name.startswith(_MARK)}

    @property
    def notes(self) -> set[str]:
        """The subjects of its notes."""
        return {file.name.removeprefix(_NOTE) for file in self.files if file.name.startswith(_NOTE)}

    @property
    def scope(self) -> str | None:
        """The scope, if the name has lost no more of it than the colons of a scheduled run's time."""
        start = self.name.rpartition("-")[0]
        guesses = (start, _TIME_OF_DAY.sub(r":\1:", start))
        return next((guess for guess in guesses if folder_name(guess) == self.name), None)


def grouped(files: Iterable[File]) -> list[Folder]:
    """Sort listed files into folders, leaving out whatever is not named as ours are."""
    folders: defaultdict[str, list[File]] = defaultdict(list)
    for file in files:
        folder, _, name = file.key.partition("/")
        is_ours = _BLOB.fullmatch(name) or _TEMPORARY.fullmatch(name) or name.startswith((_MARK, _NOTE))
        if is_ours and _FOLDER.fullmatch(folder):
            folders[folder].append(file)
    return [Folder(name, found) for name, found in folders.items()]


class Folders:
    """Marks and removes folders on behalf of one namespace."""

    def __init__(self, backend: Backend) -> None:
        self.namespace = ""
        """The namespace's id. While it is unknown, no folder is marked and every mark is ignored."""
        self._backend = backend
        self._marked: TTLCache[str, bool] = TTLCache(10_000, MARK_SECONDS)
        self._lock = threading.Lock()

    def get(self, name: str) -> Folder:
        return next(iter(grouped(self._backend.scan(name))), Folder(name, []))

    def mark(self, scope: str) -> None:
        """Say that this namespace uses a scope. `discard` relies on this coming before each write."""
        with self._lock:
            if not self.namespace or scope in self._marked:
                return
        key = f"{folder_name(scope)}/{_MARK}{self.namespace}"
        self._backend.write(key, scope.encode(errors="surrogatepass"))
        with self._lock:
            self._marked[scope] = True

    def others_in(self, folder: Folder) -> set[str]:
        """The ids of the other namespaces that use a folder."""
        return folder.namespaces - {self.namespace} if self.namespace else set()

    def scope_of(self, folder: Folder) -> str | None:
        """The scope that a folder's mark names."""
        for namespace in folder.namespaces:
            with suppress(FileNotFoundError, UnicodeError):
                scope = self._backend.read(f"{folder.name}/{_MARK}{namespace}").decode(errors="surrogatepass")
                if folder_name(scope) == folder.name:
                    return scope
        return None

    def write_note(self, scope: str, subject: str, text: str) -> None:
        self._backend.write(f"{folder_name(scope)}/{_NOTE}{subject}", text.encode())

    def read_note(self, folder: Folder, subject: str) -> str:
        with suppress(FileNotFoundError):
            return self._backend.read(f"{folder.name}/{_NOTE}{subject}").decode(errors="replace")
        return ""

    def erase(self, scope: str, keep: Collection[str]) -> int:
        """Remove a scope's blobs but for `keep`, and with the last of them its folder. Returns how many."""
        with self._lock:
            self._marked.pop(scope, None)
        folder = self.get(folder_name(scope))
        blobs = [file for file in folder.blobs if file.key.removesuffix(SET_ASIDE) not in keep]
        is_all = len(blobs) == len(folder.blobs)
        if others := self.others_in(folder):
            _log.warning(
                "The files in %s/%s stay until they are deleted in the namespace with the id %s too.",
                *(self._backend.location, folder.name, min(others)),
            )
            if is_all:
                self._unmark(folder)
            return 0
        self._backend.remove(blobs)
        if is_all:
            self._backend.remove(list(set(folder.files) - set(blobs)))
        return len({file.key for file in blobs})

    def discard(self, folder: Folder) -> bool:
        """Remove a listed folder, unless it has been written to since. Returns whether it was removed.

        A run id can be used again at any moment, with the same blobs, and a store has no "delete if
        unchanged". So the blobs are set aside first. A writer that came before that has renewed its mark,
        and gets them back. One that comes after it writes its own.
        """
        if set(self.get(folder.name).files) != set(folder.files):
            return False
        if self.others_in(folder):
            self._unmark(folder)
            return False
        moved = {file.key for file in folder.blobs if not file.version and not file.key.endswith(SET_ASIDE)}
        for key in moved:
            with suppress(FileNotFoundError):
                self._backend.rename(key, key + SET_ASIDE)
        now = self.get(folder.name)
        aside = {file for file in now.blobs if file.key.endswith(SET_ASIDE)}
        if not set(now.files) - aside <= set(folder.files):
            for key in {file.key for file in aside}:
                with suppress(FileNotFoundError):
                    self._backend.rename(key, key.removesuffix(SET_ASIDE))
            return False
        # The marks go last, so that a removal which was cut short is taken up again.
        self._backend.remove(now.blobs)
        self._backend.remove(list(set(now.files) - set(now.blobs)))
        return True

    def _unmark(self, folder: Folder) -> None:
        self._backend.remove([file for file in folder.files if file.name == _MARK + self.namespace])
