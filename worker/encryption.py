"""Encrypt every payload before it reaches Temporal or the payload store."""

from collections.abc import Sequence

from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadCodec

from perdure.activities.storage.keyring import Keyring
from perdure.core import names
from perdure.core.errors import ConfigurationError, UnreadableError


def opened(payload: Payload, keyring: Keyring) -> Payload:
    """Decrypt a payload. One written before encryption was turned on passes through."""
    if payload.metadata.get("encoding") != names.ENCRYPTED_ENCODING:
        return payload
    try:
        return Payload.FromString(keyring.open(payload.data))
    except ConfigurationError as error:
        raise UnreadableError(str(error)) from None


class EncryptionCodec(PayloadCodec):
    """A payload codec that encrypts each payload whole, including its metadata."""

    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [
            Payload(
                metadata={"encoding": names.ENCRYPTED_ENCODING},
                data=self._keyring.seal(payload.SerializeToString()),
            )
            for payload in payloads
        ]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [opened(payload, self._keyring) for payload in payloads]
