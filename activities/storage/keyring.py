"""Encrypt ("seal") and decrypt ("open") bytes with AES-256-GCM under rotating keys.

Sealed bytes are `MAGIC`, the key id's length and text, a salt and the ciphertext. Each value has
its own key, derived from the salt, so a configured key never reaches GCM's usage limit.
"""

import base64
import hashlib
import hmac
import os
import re

from perdure.activities.redaction import remember
from perdure.core.errors import ConfigurationError, how_to_install

MAGIC = b"\x00perdure-aes-gcm-1\x00"
_SALT_BYTES = 24
_NONCE = bytes(12)
"""Safe as a constant, because a derived key seals one value only."""
_ENTRY = re.compile(
    r"(?:(?P<id>[\w.-]{1,64}):)?(?:(?P<hex>[0-9a-fA-F]{64})|(?P<base64>[\w+/-]{43})=?)", re.ASCII
)


def parse_keys(text: str) -> dict[str, bytes]:
    """Read `KEY` or `ID:KEY` entries, in order. A `ValueError` never quotes the text."""
    keys: dict[str, bytes] = {}
    entries = re.findall(r"[^,\s]+", re.sub(r"\s*:\s*", ":", text))
    for place, entry in enumerate(entries or [""], start=1):
        found = _ENTRY.fullmatch(entry)
        if found is None:
            raise ValueError(
                f"key {place} is not 32 bytes in base64 or hex. Make one with `openssl rand -base64 32`"
            )
        spelled = remember(found["hex"] or found["base64"])
        key = bytes.fromhex(spelled) if found["hex"] else base64.urlsafe_b64decode(spelled + "=")
        name = found["id"] or hmac.digest(key, b"id", "sha256").hex()[:8]
        if keys.setdefault(name, key) != key:
            raise ValueError(f"key {place} has the id of an earlier key. Give each key its own id")
    return keys


class Keyring:
    """Encrypts with the first key and decrypts with any. With no keys it is falsy, and `open` raises."""

    def __init__(self, text: str | None = None) -> None:
        self._keys = parse_keys(text) if text else {}
        self._current = next(iter(self._keys), "")
        if self._keys:
            try:
                from cryptography.exceptions import InvalidTag
                from cryptography.hazmat.primitives.ciphers.aead import AESGCM
            except ImportError:
                raise ConfigurationError(
                    f"PERDURE_ENCRYPTION_KEYS needs an extra. {how_to_install('encryption')}"
                ) from None
            self._cipher, self._mismatch = AESGCM, InvalidTag

    def __bool__(self) -> bool:
        return bool(self._keys)

    def fingerprint(self, data: bytes) -> str:
        """Hash data so that only a holder of the first key can check a guess at it."""
        return self._derived(self._current, b"name", hashlib.sha256(data).digest()).hex()

    def seal(self, data: bytes, label: bytes = b"") -> bytes:
        """Encrypt data, which then opens only with the same label."""
        name, salt = self._current.encode(), os.urandom(_SALT_BYTES)
        cipher = self._cipher(self._derived(self._current, b"seal", salt))
        return b"".join((MAGIC, bytes([len(name)]), name, salt, cipher.encrypt(_NONCE, data, label)))

    def open(self, sealed: bytes, label: bytes = b"") -> bytes:
        """Decrypt what `seal` made, or raise `ConfigurationError` naming the key that is needed."""
        name_at = len(MAGIC) + 1
        salt_at = name_at + int.from_bytes(sealed[len(MAGIC) : name_at])
        body_at = salt_at + _SALT_BYTES
        name = sealed[name_at:salt_at].decode(errors="replace")
        if name not in self._keys:
            held = f"holds only {', '.join(self._keys)}" if self._keys else "is not set"
            raise ConfigurationError(
                f"This data is encrypted with key {name!r}, and PERDURE_ENCRYPTION_KEYS {held}. "
                "Add that key to the list."
            )
        cipher = self._cipher(self._derived(name, b"seal", sealed[salt_at:body_at]))
        try:
            return cipher.decrypt(_NONCE, memoryview(sealed)[body_at:], label)
        except self._mismatch:
            raise ConfigurationError(
                f"Key {name!r} in PERDURE_ENCRYPTION_KEYS does not open this data: either the data was "
                "changed, or another key had that id when it was written. Restore the original."
            ) from None

    def _derived(self, name: str, purpose: bytes, salt: bytes) -> bytes:
        return hmac.digest(self._keys[name], purpose + salt, "sha256")
