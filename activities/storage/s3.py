"""The payload store on S3, or on any server that speaks it, set up by the usual `AWS_*` variables."""

import importlib.util
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from perdure.activities.storage.backends import File
from perdure.core.errors import ConfigurationError, how_to_install

_DELETE_BATCH = 1000
_SMALL_BYTES = 1024 * 1024
_NO_VERSION = "null"
"""The version id of an object that was written while the bucket kept no versions."""
_CANNOT_LIST_VERSIONS = ("AccessDenied", "NotImplemented", "MethodNotAllowed")
_VERSIONS_ADVICE = "A bucket with versions needs s3:ListBucketVersions and s3:DeleteObjectVersion"


class Bucket:
    """Objects under one prefix. The client is made on first use, as that takes most of a second."""

    advice = "Check that the bucket exists, and AWS_ENDPOINT_URL, the region and the credentials."

    def __init__(self, name: str, prefix: str) -> None:
        if importlib.util.find_spec("boto3") is None:
            raise ConfigurationError(f"An s3:// payload store needs an extra. {how_to_install('s3')}")
        self._name = name
        self._prefix = f"{prefix}/" if prefix else ""
        self._lock = threading.Lock()
        self._made: Any = None
        self._lists_versions = True
        self.location = f"s3://{name}/{prefix}".rstrip("/")

    @property
    def _client(self) -> Any:
        with self._lock:
            if self._made is None:
                import boto3
                from botocore.config import Config

                config = Config(
                    connect_timeout=2,
                    read_timeout=5,
                    retries={"mode": "standard", "total_max_attempts": 3},
                    max_pool_connections=32,
                )
                self._made = boto3.Session().client("s3", config=config)
                self._made.meta.events.register("before-sign.s3.PutObject", _skip_handshake)
            return self._made

    def write(self, key: str, data: bytes) -> None:
        self._client.put_object(Bucket=self._name, Key=self._prefix + key, Body=data, ContentLength=len(data))

    def read(self, key: str) -> bytes:
        client = self._client
        try:
            return bytes(client.get_object(Bucket=self._name, Key=self._prefix + key)["Body"].read())
        except client.exceptions.NoSuchKey:
            raise FileNotFoundError(key) from None

    def is_outage(self, error: Exception) -> bool:
        from botocore.exceptions import ClientError, ConnectionError, HTTPClientError

        if isinstance(error, ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return bool(status >= 500 or status == 429)
        return isinstance(error, ConnectionError | HTTPClientError | TimeoutError)

    def names(self, folder: str) -> list[str]:
        return [file.name for file in self._list("list_objects_v2", folder)]

    def rename(self, key: str, new_key: str) -> None:
        client, source = self._client, {"Bucket": self._name, "Key": self._prefix + key}
        try:
            client.copy_object(Bucket=self._name, Key=self._prefix + new_key, CopySource=source)
        except client.exceptions.NoSuchKey:
            raise FileNotFoundError(key) from None
        self.remove([File(key, 0, 0)])

    def remove(self, files: Sequence[File]) -> None:
        # Naming no version needs no permission for versions, but a bucket that has them only adds a marker.
        markers = self._delete([(self._prefix + file.key, file.version) for file in files])
        if not self._lists_versions and markers:
            raise OSError(f"earlier versions were not deleted. {_VERSIONS_ADVICE}")
        self._delete([(key, _NO_VERSION) for key, _ in markers])
        self._delete([marker for marker in markers if marker[1] != _NO_VERSION])

    def scan(self, folder: str = "") -> Iterator[File]:
        try:
            yield from self._list("list_object_versions", folder)
            self._lists_versions = True
        except self._client.exceptions.ClientError as error:
            if error.response["Error"].get("Code") not in _CANNOT_LIST_VERSIONS:
                raise
            self._lists_versions = False
            yield from self._list("list_objects_v2", folder)

    def _list(self, operation: str, folder: str) -> Iterator[File]:
        start = self._prefix + (folder and f"{folder}/")
        for page in self._client.get_paginator(operation).paginate(Bucket=self._name, Prefix=start):
            for item in (
                *page.get("Contents", ()),
                *page.get("Versions", ()),
                *page.get("DeleteMarkers", ()),
            ):
                key, version = item["Key"].removeprefix(self._prefix), item.get("VersionId") or _NO_VERSION
                if key.count("/") == 1:
                    modified = item["LastModified"].timestamp()
                    yield File(key, item.get("Size", 0), modified, "" if version == _NO_VERSION else version)

    def _delete(self, objects: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
        """Delete `(key, version)` pairs, and return the delete markers that the bucket added instead."""
        markers = []
        for start in range(0, len(objects), _DELETE_BATCH):
            batch = objects[start : start + _DELETE_BATCH]
            named = [
                {"Key": key, "VersionId": version} if version else {"Key": key} for key, version in batch
            ]
            answer = self._client.delete_objects(Bucket=self._name, Delete={"Objects": named})
            if errors := answer.get("Errors"):
                code = errors[0].get("Code")
                raise OSError(f"{len(errors)} objects were not deleted ({code}). {_VERSIONS_ADVICE}")
            markers += [
                (item["Key"], item.get("DeleteMarkerVersionId") or _NO_VERSION)
                for item in answer.get("Deleted", ())
                if item.get("DeleteMarker") and not item.get("VersionId")
            ]
        return markers


def _skip_handshake(request: Any, **_: object) -> None:
    """Drop `Expect: 100-continue` for a small body.

    The handshake costs a round trip, and for an empty body it leaves botocore's connection unusable.
    """
    size = request.headers.get("X-Amz-Decoded-Content-Length") or request.headers.get("Content-Length")
    if int(size or 0) < _SMALL_BYTES:
        del request.headers["Expect"]
