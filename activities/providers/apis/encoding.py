"""What every API needs to write a request, and the cache that lets a run encode each part once."""

import json
import re
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import ClassVar, TypeVar

from pydantic_core import PydanticSerializationError, to_json

from perdure.activities.providers.apis.tool_schemas import portable
from perdure.core.base import Frozen, Json, JsonObject, digest, encodable, slug
from perdure.core.messages import Attachment
from perdure.core.model import ModelFailure, ModelRequest, RequestConfig, ToolSpec
from perdure.core.providers import Dialect

_Record = TypeVar("_Record", bound=Frozen)
_CACHED = {"type": "ephemeral"}


class Encodings:
    """A cache of records' JSON, keyed by object identity. An entry is dropped when its record is freed."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Frozen], bytes]] = {}

    def of(self, record: _Record, encode: Callable[[_Record], bytes]) -> bytes:
        """The record's cached JSON, calling `encode` on a miss."""
        entries, key = self._entries, id(record)
        if (entry := entries.get(key)) is None:
            entry = entries[key] = weakref.ref(record, lambda _: entries.pop(key, None)), encode(record)
        return entry[1]

    def each(self, records: Iterable[_Record], encode: Callable[[_Record], bytes]) -> list[bytes]:
        """`of` for each record."""
        known = self._entries.get
        return [entry[1] if (entry := known(id(item))) else self.of(item, encode) for item in records]


class Writer(ABC):
    """Writes requests for one model at one server."""

    path: ClassVar[str]
    package: ClassVar[str] = "openai"
    """The package whose client sends these requests."""

    def __init__(self, provider: str, model: str, owner: str, dialect: Dialect, extra: JsonObject) -> None:
        self.provider = provider
        self.model = model
        self.owner = owner
        self.dialect = dialect
        self.extra = dict(extra)
        """The user's own fields, which replace any of the same name."""
        self.cache_control = self.extra.pop("cache_control", _CACHED) if dialect.caches else None
        """What marks a place up to which the prompt is cached, or None to mark none."""
        self.frames = Encodings()
        self.systems = Encodings()
        self.messages = Encodings()

    @abstractmethod
    def body(self, request: ModelRequest) -> bytes:
        """The request as JSON."""

    def portable(self, config: RequestConfig) -> RequestConfig:
        """The config, with its schemas rewritten into ones that this provider takes."""
        rewrite = partial(portable, provider=self.provider, model=self.model)
        tools = tuple(tool.replace(input_schema=rewrite(tool.input_schema)) for tool in config.tools)
        output = config.output_schema
        is_sent = output and output.get("type") == "object"
        return config.replace(
            tools=tools, output_schema=rewrite(output, is_output=True) if output and is_sent else None
        )


def joined(options: bytes, name: bytes, items: list[bytes]) -> bytes:
    """Add a non-empty list to an encoded object, copying the bulk of it only once."""
    items[0] = b'%s,"%s":[%s' % (options[:-1], name, items[0])
    items[-1] += b"]}"
    return b",".join(items)


def dump(value: Json) -> bytes:
    """Encode as JSON, replacing any lone surrogates."""
    try:
        return to_json(value)
    except PydanticSerializationError:
        return encodable(json.dumps(value, ensure_ascii=False)).encode()


def call_id(original: str, dialect: Dialect) -> str:
    """An id that this server accepts, the same for a call and for its result."""
    return original if re.fullmatch(dialect.call_id, original, re.ASCII) else digest(original, length=9)


def call_name(name: str) -> str:
    """A tool name that the API accepts in an earlier call. The model may have made up an invalid one."""
    return slug(name, 64) or "unnamed"


def function(tool: ToolSpec) -> JsonObject:
    """A tool's name, description and parameters, as OpenAI's APIs declare a function."""
    parameters = {"type": "object", "properties": {}, **tool.input_schema}
    described = {"description": tool.description} if tool.description else {}
    return {"name": tool.name, **described, "parameters": parameters}


def source(attachment: Attachment) -> str:
    """An attachment's URL, or its data as a `data:` URL."""
    return attachment.url or f"data:{attachment.media_type};base64,{attachment.data}"


def file_name(attachment: Attachment) -> str:
    return attachment.name or f"file.{attachment.media_type.rpartition('/')[2]}"


def unreadable(attachment: Attachment, instead: str) -> ModelFailure:
    """The failure for a file that the provider would refuse, or drop in silence."""
    return ModelFailure(
        "bad_request", f"This provider cannot read {file_name(attachment)!r}. Attach {instead}."
    )


def inline_text(attachment: Attachment) -> str | None:
    """A text file as plain text, which every model can read."""
    try:
        text = attachment.text
    except ValueError:
        raise ModelFailure("bad_request", f"The data of {file_name(attachment)!r} is not base64.") from None
    return None if text is None else f"{file_name(attachment)}:\n{text}"
