"""The payload store: immutable bytes that are too large for history, filed by run.

A key is `<folder>/<hash>`. Keys and scopes are read from histories, so neither is trusted as a path.
"""

import asyncio
import hashlib
import re
import threading
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import unquote

from perdure.activities.redaction import scrub_error
from perdure.activities.storage.backends import Backend, Directory, Memory
from perdure.activities.storage.background import in_background
from perdure.activities.storage.keyring import MAGIC, Keyring
from perdure.activities.storage.s3 import Bucket
from perdure.core.base import digest
from perdure.core.errors import ConfigurationError, StoreError
from perdure.core.messages import BlobRef

_T = TypeVar("_T")

_KEY = re.compile(r"[A-Za-z0-9_-]{1,100}/[0-9a-f]{64}")
_S3 = re.compile(r"s3://(?P<bucket>[\w.-]+)(?P<prefix>/.*)?", re.IGNORECASE)
_FILE = re.compile(r"file://(localhost)?(?P<path>/.*)", re.IGNORECASE)
_CALLS_AT_ONCE = 32
_TIMEOUT_SECONDS = 20.0
_SLOWEST_BYTES_PER_SECOND = 1024 * 1024
_SCOPE_TIMEOUT_SECONDS = 300.0


class Blobs:
    """A store that any thread's event loop may use. Every failure is a `StoreError`."""

    def __init__(self, backend: Backend, keyring: Keyring | None = None) -> None:
        self._backend = backend
        self._slots = threading.Semaphore(_CALLS_AT_ONCE)
        self.keyring = keyring or Keyring()
        self.location = backend.location

    @classmethod
    def at(cls, location: str | Path, keyring: Keyring | None = None) -> Self:
        """Open a directory, a `file://` URL or `s3://bucket/prefix`, without touching it yet."""
        text = str(location)
        if found := _S3.fullmatch(text):
            return cls(Bucket(found["bucket"], (found["prefix"] or "").strip("/")), keyring)
        if found := _FILE.fullmatch(text):
            return cls(Directory(Path(unquote(found["path"]))), keyring)
        if "://" in text:
            raise ConfigurationError(
                "PERDURE_PAYLOAD_STORE must be a directory, file:///absolute/path or s3://bucket/prefix. "
                "An S3 server's address goes in AWS_ENDPOINT_URL, and its credentials in AWS_* variables."
            )
        return cls(Directory(Path(text).absolute()), keyring)

    @classmethod
    def holding(cls, files: Mapping[str, bytes], keyring: Keyring | None = None) -> Self:
        """Make a store in memory from what `dump` returned, to replay a history anywhere."""
        return cls(Memory(files), keyring)

    async def put(self, scope: str, data: bytes) -> BlobRef:
        """Store data durably. The same data, scope and first encryption key give the same reference."""

        def write() -> BlobRef:
            name = self.keyring.fingerprint(data) if self.keyring else hashlib.sha256(data).hexdigest()
            key = f"{_folder(scope)}/{name}"
            self._backend.write(key, self.keyring.seal(data, key.encode()) if self.keyring else data)
            return BlobRef(key=key, size=len(data))

        return await self._call("write to", write, _timeout_for(len(data)))

    async def get(self, ref: BlobRef) -> bytes:
        """Return exactly the bytes that were stored."""
        self._check(ref.key)
        return await self._call("read from", lambda: self._verified(ref.key), _timeout_for(ref.size))

    async def keys(self, scope: str) -> list[str]:
        """List a scope's keys, in order."""
        return await self._call("list", lambda: self._keys(scope), _SCOPE_TIMEOUT_SECONDS)

    async def dump(self, scope: str) -> dict[str, bytes]:
        """Return a scope's files as stored, so encrypted ones stay encrypted."""

        def read() -> dict[str, bytes]:
            return {key: self._backend.read(key) for key in self._keys(scope)}

        return await self._call("read from", read, _SCOPE_TIMEOUT_SECONDS)

    async def as_stored(self, key: str) -> bytes:
        """Return one file as `dump` would."""
        self._check(key)
        return await self._call("read from", lambda: self._backend.read(key), _SCOPE_TIMEOUT_SECONDS)

    async def delete(self, scope: str) -> int:
        """Remove everything in a scope, and return how many blobs that was."""

        def remove() -> int:
            count = len(self._keys(scope))
            self._backend.remove(_folder(scope))
            return count

        return await self._call("delete from", remove, _SCOPE_TIMEOUT_SECONDS)

    async def check(self) -> None:
        """Prove that the store can be written and read, and leave nothing in it."""
        scope = f"check-{uuid.uuid4().hex}"
        await self.get(await self.put(scope, b"check"))
        await self.delete(scope)

    def _check(self, key: str) -> None:
        if not _KEY.fullmatch(key):
            raise StoreError(f"{key[:200]!r} is not a key of the payload store {self.location}.")

    def _keys(self, scope: str) -> list[str]:
        folder = _folder(scope)
        return sorted(filter(_KEY.fullmatch, (f"{folder}/{name}" for name in self._backend.names(folder))))

    def _verified(self, key: str) -> bytes:
        try:
            stored = self._backend.read(key)
        except FileNotFoundError:
            raise StoreError(
                f"The payload store {self.location} has no {key}. Give every worker and client the same "
                "PERDURE_PAYLOAD_STORE; if they have it, the file was deleted and must be restored."
            ) from None
        if key.endswith(hashlib.sha256(stored).hexdigest()):
            return stored
        if stored.startswith(MAGIC):
            return self.keyring.open(stored, key.encode())
        raise StoreError(f"{key} in the payload store {self.location} is damaged. Restore it from a backup.")

    async def _call(self, verb: str, work: Callable[[], _T], seconds: float) -> _T:
        try:
            async with asyncio.timeout(seconds):
                return await asyncio.wrap_future(in_background(work, self._slots))
        except StoreError:
            raise
        except ConfigurationError as error:
            problem = str(error)
        except Exception as error:
            cause = scrub_error(str(error)).rstrip(".") or f"no answer in {seconds:.0f} s"
            problem = f"{cause}. {self._backend.advice} PERDURE_PAYLOAD_STORE names the store."
        raise StoreError(f"Cannot {verb} the payload store {self.location}: {problem}")


def _folder(scope: str) -> str:
    # The hash keeps scopes apart that differ only in case or in replaced characters.
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', scope)[:80]}-{digest(scope)}"


def _timeout_for(size: int) -> float:
    return _TIMEOUT_SECONDS + min(max(size, 0) / _SLOWEST_BYTES_PER_SECOND, _SCOPE_TIMEOUT_SECONDS)
