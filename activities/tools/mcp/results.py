"""Turn what an MCP tool returned into what a model can read, with each thing in it once.

Servers repeat their content in `structuredContent`, wholly or in part. Whichever of the two says
less is left out. Images, audio and binary resources become attachments.
"""

import base64
import json
import mimetypes
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from mcp import types

from perdure.core.attachments import Attachment
from perdure.core.base import Json
from perdure.core.json_values import map_leaves, too_deep

_LONG_CHARS = 80
"""A shorter string may well occur twice by chance, and costs little if it does."""
_SEARCHED_CHARS = 10**9
"""Looking for each of many strings in a long text takes about a second for this many."""


def result_value(result: types.CallToolResult) -> Any:
    """The result as text or as JSON. With attachments, it is a list of texts, attachments and JSON."""
    blocks = [block.model_dump(by_alias=True, exclude_none=True) for block in result.content]
    structured = result.structured_content
    if too_deep(structured):
        structured = None if blocks else json.dumps(structured, ensure_ascii=False)
    said = [_text_of(block) for block in blocks if _text_of(block).strip()]
    inner = _unwrapped(structured)
    if (
        isinstance(inner, list)
        and inner
        and len(said) == len(blocks)
        and inner in (said, [*map(_parsed, said)])
    ):
        blocks, structured = [], inner  # Servers give a list one block an item.
    elif structured is not None and _repeats(structured, blocks, said):
        structured = None
    elif structured is not None:
        held = {_spelled(value) for value in _within(structured)}
        blocks = [block for block in blocks if block["type"] != "text" or not _is_among(block["text"], held)]
    files: dict[str, Attachment] = {}
    parts = [part for block in blocks if (part := _part(block, files))]
    if structured is not None:
        structured = _without_files(structured, files, parts)
    parts = [_without_data(part, files) if isinstance(part, str) else part for part in parts]
    if structured is None:
        return parts if files else "\n".join(map(str, parts))
    if not parts:
        return structured
    texts = [part for part in parts if isinstance(part, str)]
    if sum(map(_is_long, _within(structured))) * sum(map(len, texts)) < _SEARCHED_CHARS:
        structured = map_leaves(structured, lambda leaf: "[as above]" if _is_quoted(leaf, texts) else leaf)
    return [*parts, structured] if files else "\n".join((*texts, json.dumps(structured, ensure_ascii=False)))


def _repeats(structured: Json, blocks: list[Json], said: list[str]) -> bool:
    """Whether the blocks say all that the structured content does."""
    inner, parsed = _unwrapped(structured), [_json_in(text) for text in said]
    payloads, copies = (
        [*map(_payload, blocks)],
        [*map(_payload, inner if isinstance(inner, list) else [inner])],
    )
    if copies and all(copies) and set(copies) <= set(payloads):
        return True
    if any(_is_file(value) and _payload(value) not in payloads for value in _within(structured)):
        return False
    return bool(said) and (structured in parsed or inner in (*parsed, *said, "\n".join(said), "".join(said)))


def _unwrapped(structured: Json) -> Json:
    """The value that a server wrapped, as in `{"result": 5}` or `{"content": "…"}`, to make it an object."""
    if isinstance(structured, dict) and len(structured) == 1:
        [(name, value)] = structured.items()
        if name == "result" or isinstance(value, str | list | dict):
            return value
    return structured


def _part(block: Json, files: dict[str, Attachment]) -> str | Attachment:
    """A content block as the model gets it. An attachment is also added to `files`, under its base64."""
    if block["type"] == "resource_link":
        about = (block.get(key) for key in ("name", "uri", "mimeType", "description"))
        return f"[link: {', '.join(filter(None, about))}]"
    source = block.get("resource", block)
    if "text" in source:
        text: str = source["text"]
        return f"[resource: {source['uri']}]\n{text}" if "uri" in source else text * bool(text.strip())
    if (data := _payload(block)) in files:
        return ""
    name = unquote(str(source.get("uri", "")).partition("?")[0].rpartition("/")[2])
    media_type = str(source.get("mimeType") or mimetypes.guess_type(name)[0] or "application/octet-stream")
    # Servers also send data URLs, broken lines, the URL-safe alphabet and no padding.
    letters = "".join(data.rpartition(",")[2].split()).rstrip("=").replace("-", "+").replace("_", "/")
    letters += "=" * (-len(letters) % 4)
    with suppress(ValueError):
        if base64.b64decode(letters, validate=True):
            return files.setdefault(data, Attachment(media_type=media_type, data=letters, name=name))
    return f"[{name or block['type']}: {media_type}, {'not valid base64' if data else 'empty'}]"


def _without_files(value: Json, files: dict[str, Attachment], parts: list[str | Attachment]) -> Json:
    """Structured content without base64. Files that only it holds are added to `parts`."""
    if isinstance(value, list):
        return [_without_files(item, files, parts) for item in value]
    if not isinstance(value, dict):
        return _without_data(value, files) if isinstance(value, str) else value
    if _is_file(value) and isinstance(part := _part(value, files), Attachment):
        parts.append(part)
    return {key: _without_files(item, files, parts) for key, item in value.items()}


def _without_data(text: str, files: dict[str, Attachment]) -> str:
    for data in files:
        if data == text or len(data) >= _LONG_CHARS:
            text = text.replace(data, "[attached]")
    return text


def _payload(block: Json) -> str:
    """The text or the base64 of a value that has the form of a content block, else an empty string."""
    match block:
        case (
            {"type": "text", "text": str(payload)}
            | {"type": "image" | "audio", "data": str(payload)}
            | {"type": "resource", "resource": {"blob": str(payload)} | {"text": str(payload)}}
        ):
            return payload
    return ""


def _is_file(value: Json) -> bool:
    match value:
        case {"type": "image" | "audio", "data": str(), "mimeType": str()}:
            return "text" not in value and "resource" not in value
        case {"type": "resource", "resource": {"blob": str()} as resource}:
            return "text" not in resource
    return False


def _text_of(block: Json) -> str:
    return str(block.get("resource", block).get("text", ""))


def _within(value: Json) -> Iterator[Json]:
    """A value and all the values in it."""
    yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _within(item)


def _spelled(value: Json) -> str:
    """A string as it is, and a list or an object as JSON that is the same for equal ones."""
    if isinstance(value, dict | list):
        return json.dumps(value, sort_keys=True)
    return value if isinstance(value, str) else ""


def _is_among(text: str, spellings: set[str]) -> bool:
    return text in spellings or (_spelled(_parsed(text)) or text) in spellings


def _is_long(value: Json) -> bool:
    return isinstance(value, str) and len(value) >= _LONG_CHARS


def _is_quoted(leaf: Json, texts: list[str]) -> bool:
    return _is_long(leaf) and any(leaf in text for text in texts)


def _parsed(text: str) -> Json:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _json_in(text: str) -> Json:
    """The text as JSON, or else the object that it holds among other words."""
    if (parsed := _parsed(text)) is text and "{" in text:
        with suppress(ValueError, RecursionError):
            return json.JSONDecoder().raw_decode(text, text.index("{"))[0]
    return parsed
