"""Turn values into payloads and back, as cheaply as the SDK allows: this runs many times a turn.

The SDK rebuilds its converter for each activity, command and call, and takes every payload through
External Storage. The subclasses here override private methods to skip both, which is why the SDK's
minor version is pinned.
"""

import asyncio
import functools
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Self, TypeVar

from pydantic_core import to_json
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.contrib.pydantic import PydanticPayloadConverter
from temporalio.converter import (
    ActivitySerializationContext,
    DataConverter,
    DefaultFailureConverter,
    DefaultFailureConverterWithEncodedAttributes,
    ExternalStorage,
    PayloadConverter,
    SerializationContext,
    StorageDriver,
    StorageDriverActivityInfo,
    StorageDriverClaim,
    StorageDriverRetrieveContext,
    StorageDriverStoreContext,
    StorageDriverWorkflowInfo,
)
from temporalio.converter._extstore import ExternalStorageError

from perdure.activities.storage.blobs import Blobs
from perdure.activities.storage.keyring import Keyring
from perdure.core.base import Frozen
from perdure.core.errors import StoreError, UnreadableError
from perdure.core.limits import EXTERNAL_PAYLOAD_BYTES
from perdure.core.messages import BlobRef
from perdure.core.names import root_of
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
        external_storage=_Storage(drivers=[driver], payload_size_threshold=EXTERNAL_PAYLOAD_BYTES),
    )


class Payloads(PayloadConverter):
    """Perdure's records without their defaults, and anything else as Temporal's pydantic converter does."""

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
        if isinstance(hint, type) and _is_record(hint):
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


@functools.lru_cache(maxsize=1024)
def _is_record(hint: type) -> bool:
    return issubclass(hint, Frozen)


def _copy(original: _T, **changes: object) -> _T:
    clone = object.__new__(type(original))
    clone.__dict__.update(original.__dict__, **changes)
    return clone


@dataclass(frozen=True)
class _Storage(ExternalStorage):
    def _with_store_context(self, ctx: StorageDriverStoreContext) -> Self:
        return _copy(self, _store_context=ctx)


@dataclass(frozen=True)
class _Converter(DataConverter):
    def with_context(self, context: SerializationContext) -> Self:
        # A plugin may have swapped in parts that do depend on the context.
        ours = self.payload_converter_class is Payloads and (
            self.payload_codec is None or type(self.payload_codec) is EncryptionCodec
        )
        return self if ours else super().with_context(context)

    def _with_contexts(
        self, serialization_ctx: SerializationContext, store_ctx: StorageDriverStoreContext
    ) -> Self:
        # A heartbeat's target is its activity, which would put it out of reach of its run's deletion.
        if (
            isinstance(store_ctx.target, StorageDriverActivityInfo)
            and isinstance(serialization_ctx, ActivitySerializationContext)
            and serialization_ctx.workflow_id
        ):
            run = StorageDriverWorkflowInfo(
                namespace=serialization_ctx.namespace, id=serialization_ctx.workflow_id
            )
            store_ctx = StorageDriverStoreContext(run, store_ctx.namespace)
        return self.with_context(serialization_ctx)._with_store_context(store_ctx)

    def _with_store_context(self, store_ctx: StorageDriverStoreContext) -> Self:
        storage = self.external_storage
        return _copy(self, external_storage=storage and storage._with_store_context(store_ctx))

    async def _external_store_payload_sequence(self, payloads: Sequence[Payload]) -> list[Payload]:
        if all(payload.ByteSize() < EXTERNAL_PAYLOAD_BYTES for payload in payloads):
            return list(payloads)
        return await super()._external_store_payload_sequence(payloads)

    async def _external_retrieve_payload_sequence(self, payloads: Sequence[Payload]) -> list[Payload]:
        if all(payload.metadata.get("encoding") != b"json/protobuf" for payload in payloads):
            return list(payloads)
        return await super()._external_retrieve_payload_sequence(payloads)


class _StoreFailure(StoreError, ExternalStorageError):
    """The SDK hides any other error from a driver behind a message that names no store."""


class _Driver(StorageDriver):
    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    def name(self) -> str:
        return "perdure"

    def type(self) -> str:
        return "perdure.blobs"

    async def store(
        self, context: StorageDriverStoreContext, payloads: Sequence[Payload]
    ) -> list[StorageDriverClaim]:
        scope = root_of((context.target and context.target.id) or "")
        refs = await _all(self._blobs.put(scope, p.SerializeToString(deterministic=True)) for p in payloads)
        return [StorageDriverClaim({"key": ref.key, "size": str(ref.size)}) for ref in refs]

    async def retrieve(
        self, context: StorageDriverRetrieveContext, claims: Sequence[StorageDriverClaim]
    ) -> list[Payload]:
        stored = await _all(self._blobs.get(BlobRef.model_validate(claim.claim_data)) for claim in claims)
        return [Payload.FromString(data) for data in stored]


async def _all(calls: Iterable[Awaitable[_T]]) -> list[_T]:
    try:
        return await asyncio.gather(*calls)
    except StoreError as error:
        raise _StoreFailure(str(error)) from None
