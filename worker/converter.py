"""Turn values into payloads and back, and keep large payloads in the payload store."""

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, TypeVar

from pydantic_core import to_json
from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.common import RawValue
from temporalio.contrib.pydantic import PydanticPayloadConverter
from temporalio.converter import (
    DataConverter,
    DefaultFailureConverter,
    DefaultFailureConverterWithEncodedAttributes,
    ExternalStorage,
    PayloadConverter,
    StorageDriver,
    StorageDriverClaim,
    StorageDriverRetrieveContext,
    StorageDriverStoreContext,
    StorageDriverWorkflowInfo,
)
from temporalio.exceptions import TemporalError

from perdure.activities.storage.blobs import Blobs
from perdure.activities.storage.keyring import Keyring
from perdure.core import names
from perdure.core.base import Frozen
from perdure.core.errors import StoreError, UnreadableError
from perdure.core.limits import EXTERNAL_PAYLOAD_BYTES
from perdure.core.messages import BlobRef
from perdure.worker.encryption import EncryptionCodec, opened
from perdure.worker.settings import Settings

_T = TypeVar("_T")

_JSON = b"json/plain"
_GENERAL = PydanticPayloadConverter()
_NO_KEYS = Keyring()


def keyring(settings: Settings) -> Keyring:
    """Return the configured keys, which may be none."""
    keys = settings.encryption_keys
    return Keyring(keys.get_secret_value() if keys else None)


def open_blobs(settings: Settings) -> Blobs:
    """Open the named payload store, else the one in `settings.home`."""
    return Blobs.at(settings.payload_store or settings.folder("payloads"), keyring(settings))


def data_converter(settings: Settings | None = None, blobs: Blobs | None = None) -> DataConverter:
    """Return the converter that `connect` uses, for a replayer or a client of your own."""
    settings = settings or Settings()
    keys = keyring(settings)
    driver = _Driver(blobs or open_blobs(settings))
    return _Converter(
        payload_converter_class=Payloads,
        payload_codec=EncryptionCodec(keys) if keys else None,
        failure_converter_class=(
            DefaultFailureConverterWithEncodedAttributes if keys else DefaultFailureConverter
        ),
        external_storage=ExternalStorage(drivers=[driver], payload_size_threshold=EXTERNAL_PAYLOAD_BYTES),
    )


class Payloads(PayloadConverter):
    """Encodes Perdure's records as JSON without defaults, and the rest with Temporal's pydantic converter."""

    def to_payloads(self, values: Sequence[Any]) -> list[Payload]:
        return [_to_payload(value) for value in values]

    def from_payloads(self, payloads: Sequence[Payload], type_hints: list[type] | None = None) -> list[Any]:
        return [_from_payload(payload, hint) for payload, hint in zip_longest(payloads, type_hints or ())]


def _to_payload(value: Any) -> Payload:
    if isinstance(value, Frozen):
        data = value.encoded()
    elif type(value) is str:
        data = to_json(value)
    elif type(value) in (list, tuple) and value and all(isinstance(item, Frozen) for item in value):
        data = b"[%b]" % b",".join(item.encoded() for item in value)
    else:
        return _GENERAL.to_payload(value)
    payload = Payload(data=data)
    payload.metadata["encoding"] = _JSON
    return payload


def _from_payload(payload: Payload, hint: Any) -> Any:
    if payload.metadata.get("encoding") == _JSON:
        if isinstance(hint, type) and Frozen in hint.__mro__:
            return hint.__pydantic_validator__.validate_json(payload.data)  # type: ignore[attr-defined]
    elif hint is not RawValue:
        # A payload that is still encrypted here had no codec: this raises, naming its key.
        opened(payload, _NO_KEYS)
        if payload.metadata.get("encoding") not in _GENERAL.converters:
            raise UnreadableError(
                "This data was written with a codec that Perdure lacks. "
                "Pass the runtime your own Temporal client, as client=."
            )
    return _GENERAL.from_payload(payload, hint)


@dataclass(frozen=True)
class _Converter(DataConverter):
    """Raises the store's own `StoreError`, which Temporal wraps in an error that names no store."""

    async def encode(self, values: Sequence[Any]) -> list[Payload]:
        return await _unwrapped(super().encode(values))

    async def decode(self, payloads: Sequence[Payload], type_hints: list[type] | None = None) -> list[Any]:
        return await _unwrapped(super().decode(payloads, type_hints))

    async def decode_failure(self, failure: Failure) -> BaseException:
        return await _unwrapped(super().decode_failure(failure))


async def _unwrapped(work: Awaitable[_T]) -> _T:
    try:
        return await work
    except TemporalError as error:
        if isinstance(error.cause, StoreError):
            raise error.cause from None
        raise


class _Driver(StorageDriver):
    """Temporal's external storage driver for the payload store. It files payloads under their root run."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    def name(self) -> str:
        return names.STORAGE_DRIVER

    def type(self) -> str:
        return names.STORAGE_DRIVER_TYPE

    async def store(
        self, context: StorageDriverStoreContext, payloads: Sequence[Payload]
    ) -> list[StorageDriverClaim]:
        # What an activity reports is filed under its run, so that deleting the run removes it.
        is_report = not isinstance(context.target, StorageDriverWorkflowInfo) and activity.in_activity()
        scope = names.root_of(
            (activity.info().workflow_id if is_report else context.target and context.target.id) or ""
        )
        refs = await asyncio.gather(
            *(self._blobs.put(scope, p.SerializeToString(deterministic=True)) for p in payloads)
        )
        return [StorageDriverClaim({"key": ref.key, "size": str(ref.size)}) for ref in refs]

    async def retrieve(
        self, context: StorageDriverRetrieveContext, claims: Sequence[StorageDriverClaim]
    ) -> list[Payload]:
        stored = await asyncio.gather(
            *(self._blobs.get(BlobRef.model_validate(c.claim_data)) for c in claims)
        )
        return [Payload.FromString(data) for data in stored]
