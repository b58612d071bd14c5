"""The base of everything that enters history, and text helpers that go with it."""

import hashlib
import re
from collections.abc import Collection, Iterator
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

Json = Any
"""A value made of dicts, lists, strings, numbers, booleans and None."""

JsonObject = dict[str, Any]

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Frozen(BaseModel):
    """An immutable record.

    Fields at their default are left out of history, so a default is part of the stored
    format: add fields freely, but never change a default or rename a field.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed. A name that is no field raises `TypeError`."""
        if unknown := changes.keys() - self.__dict__.keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}.")
        return self.model_copy(update=changes)

    def encoded(self) -> bytes:
        """Return the JSON that history holds for this record."""
        return self.__pydantic_serializer__.to_json(self, exclude_defaults=True)


def digest(*parts: str, length: int = 16) -> str:
    """Hash strings so that different splits of the same text differ."""
    joined = "".join(f"{len(part)}:{part}" for part in parts)
    return hashlib.sha256(joined.encode(errors="surrogatepass")).hexdigest()[:length]


def slug(name: str, limit: int = 48) -> str:
    """Spell a name with the characters that ids, queues and tool names allow.

    A name that had to change gets a hash, so different names keep different slugs.
    """
    plain = re.sub(r"[^A-Za-z0-9_-]+", "_", name)
    if plain == name and len(name) <= limit:
        return name
    return f"{plain[: limit - 7].strip('_')}_{digest(name, length=6)}"


def encodable(text: str) -> str:
    """Replace lone surrogates, which JSON in UTF-8 cannot carry."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def printable(text: str) -> str:
    """Escape control characters and bidirectional overrides, so that the text is safe to print."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), encodable(text))


def flatten(items: Any) -> Iterator[Any]:
    """Yield the items of an option that may be None, a single item, a list or nested lists."""
    if isinstance(items, Collection) and not isinstance(items, str | bytes | dict):
        for item in items:
            yield from flatten(item)
    elif items is not None:
        yield items


def tidy(text: str) -> str:
    """Strip the whitespace and quotes that `docker --env-file` and the like leave around a value."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
