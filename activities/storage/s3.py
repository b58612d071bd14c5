"""The payload store on S3, or on any server that speaks it, set up by the usual `AWS_*` variables."""

import importlib.util
import threading
from typing import Any

from perdure.core.errors import ConfigurationError, how_to_install

_DELETE_BATCH = 1000
_SMALL_BYTES = 1024 * 1024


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

    def names(self, folder: str) -> list[str]:
        start = f"{self._prefix}{folder}/"
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._name, Prefix=start)
        return [item["Key"].removeprefix(start) for page in pages for item in page.get("Contents", ())]

    def remove(self, folder: str) -> None:
        objects = [{"Key": f"{self._prefix}{folder}/{name}"} for name in self.names(folder)]
        for start in range(0, len(objects), _DELETE_BATCH):
            batch = {"Objects": objects[start : start + _DELETE_BATCH], "Quiet": True}
            if errors := self._client.delete_objects(Bucket=self._name, Delete=batch).get("Errors"):
                raise OSError(f"{len(errors)} objects were not deleted ({errors[0].get('Code')})")


def _skip_handshake(request: Any, **_: object) -> None:
    """Drop `Expect: 100-continue` for a small body.

    The handshake costs a round trip, and for an empty body it leaves botocore's connection unusable.
    """
    size = request.headers.get("X-Amz-Decoded-Content-Length") or request.headers.get("Content-Length")
    if int(size or 0) < _SMALL_BYTES:
        del request.headers["Expect"]
