"""Run agents through a user's own Temporal client, without changing how it encodes the user's data.

Agents keep Perdure's payload format and store, and take the client's codec. Both formats are plain JSON
on the wire, so each side reads what the other writes once it has the codec and the store.
"""

from dataclasses import replace

from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import (
    DataConverter,
    DefaultFailureConverterWithEncodedAttributes,
    ExternalStorage,
    PayloadCodec,
    StorageDriver,
    StorageDriverSelectContext,
)

from perdure.activities.storage.blobs import Blobs
from perdure.core.errors import ConfigurationError
from perdure.core.messages import BlobRef
from perdure.worker.converter import data_converter, keyring, open_blobs
from perdure.worker.encryption import EncryptionCodec
from perdure.worker.settings import Settings
from perdure.worker.telemetry.setup import CallerTrace

_MARK = b"encoded\n"


def adapted(client: Client, settings: Settings) -> tuple[Client, Blobs]:
    """Return a client for agents that shares the user's connection and codec, and its payload store."""
    theirs = client.data_converter
    _check_keys(theirs, settings)
    blobs = open_blobs(settings)
    ours = data_converter(settings, blobs)
    if (codec := theirs.payload_codec) and not settings.encryption_keys:
        failures = DefaultFailureConverterWithEncodedAttributes
        ours = replace(ours, payload_codec=codec, failure_converter_class=failures)
        blobs = _Encoded(blobs, codec)
    ours = replace(ours, external_storage=_also_reading(ours.external_storage, theirs.external_storage))
    config = client.config(active_config=True)
    config["data_converter"], config["plugins"] = ours, []
    config["interceptors"] = [*config["interceptors"], CallerTrace()]
    return Client(**config), blobs


def reading_agents(theirs: DataConverter, settings: Settings) -> DataConverter:
    """Extend a user's converter to read agents' results from the payload store. It writes as before."""
    _check_keys(theirs, settings)
    # Unlike `open_blobs`, this creates no folder, which a replay would not need.
    blobs = Blobs.at(settings.payload_store or settings.home / "payloads", keyring(settings))
    ours = data_converter(settings, blobs).external_storage
    return replace(theirs, external_storage=_also_reading(theirs.external_storage, ours))


def _check_keys(theirs: DataConverter, settings: Settings) -> None:
    if settings.encryption_keys and not isinstance(theirs.payload_codec, EncryptionCodec):
        raise ConfigurationError(
            "PERDURE_ENCRYPTION_KEYS is set, but agents use the codec of your Temporal client, which does "
            "not have those keys. Give its data converter payload_codec=perdure.temporal.encryption_codec(), "
            "or unset the keys to rely on a codec of your own."
        )


def _also_reading(writer: ExternalStorage | None, other: ExternalStorage | None) -> ExternalStorage | None:
    """External storage that writes as `writer` does, and can also read with `other`'s drivers."""
    own = list(writer.drivers) if writer else []
    added = [d for d in (other.drivers if other else ()) if d.name() not in {each.name() for each in own}]
    if not added:
        return writer

    def select(context: StorageDriverSelectContext, payload: Payload) -> StorageDriver | None:
        if writer and writer.driver_selector:
            return writer.driver_selector(context, payload)
        return own[0] if own else None

    threshold = {"payload_size_threshold": writer.payload_size_threshold} if writer else {}
    return ExternalStorage(drivers=[*own, *added], driver_selector=select, **threshold)


class _Encoded(Blobs):
    """Applies the user's codec to transcripts and large results, which Temporal never sees as payloads."""

    def __init__(self, plain: Blobs, codec: PayloadCodec) -> None:
        super().__init__(plain._backend)
        self._codec, self.folders, self._identity = codec, plain.folders, plain._identity

    async def put(self, scope: str, data: bytes) -> BlobRef:
        [encoded] = await self._codec.encode([Payload(metadata={"encoding": b"binary/plain"}, data=data)])
        return await super().put(scope, _MARK + encoded.SerializeToString(deterministic=True))

    async def get(self, ref: BlobRef) -> bytes:
        stored = await super().get(ref)
        if not stored.startswith(_MARK):
            return stored
        [decoded] = await self._codec.decode([Payload.FromString(stored.removeprefix(_MARK))])
        return decoded.data
