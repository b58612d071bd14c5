"""Turn a response's body into a tool's result: a JSON value, text or an attachment."""

import codecs
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.message import Message
from functools import cache
from typing import Any, NoReturn

from perdure.activities.tools.http.arguments import is_json
from perdure.core.attachments import Attachment
from perdure.core.runs import Value

_PARSED_CHARS = 256 * 1024
_ESCAPE = re.compile(r"\\u[dD][89abAB]..\\u....|\\u....|\\.")
_SHOWN = ("image/", "application/pdf")
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_DECLARATION = re.compile(
    rb"""<(?:\?xml[^>]*encoding|meta[^>]*charset)\s*=\s*["']?([\w.:-]+)""", re.IGNORECASE
)
_SUPERSETS = {"iso8859-1": "cp1252", "shift_jis": "cp932", "euc_kr": "cp949", "gb2312": "gb18030"}
"""Servers name the first and send the second, and browsers read it so."""
_NOT_CHARSETS = ("idna", "punycode", "unicode-escape", "raw-unicode-escape", "undefined")


def result_of(body: bytes, headers: Mapping[str, str], mask: Callable[[str], str]) -> Any:
    """What a successful response gives the model. It takes a while for a large body."""
    media = _media_type(headers)
    if not (media.startswith("text/") or media.endswith(("/xml", "+xml")) or is_json(media)):
        # Stores often label every file as plain bytes, so the content has a say.
        kind = Attachment.from_bytes(body[:64], media or "application/octet-stream").media_type
        if kind.startswith(_SHOWN):
            name = _field(headers, "content-disposition").get_filename("")
            return Attachment.from_bytes(body, kind, name=mask(name)[:200])
    text, fault = decoded(body, headers)
    if media.startswith(("audio/", "video/")) or "\0" in text:
        return f"[{media or 'binary'}, {len(body):,} bytes]"
    if is_json(media) and not fault:
        with suppress(ValueError, RecursionError):
            return _checked(text) if len(text) > _PARSED_CHARS else json.loads(text, parse_constant=_not_json)
    return f"{text}\n[{fault}]" if fault else text


def decoded(body: bytes, headers: Mapping[str, str]) -> tuple[str, str]:
    """A body as text, and a sentence that says so if some of it could not be read.

    The charset is that of a byte order mark, the header or the markup, in this order, and else UTF-8.
    """
    media, label = _media_type(headers), _field(headers, "content-type").get_content_charset("")
    if body.startswith(_MARKS) or (is_json(media) and not label):
        label = json.detect_encoding(body)
    elif not label and media.endswith(("html", "xml")) and (found := _DECLARATION.search(body[:2_048])):
        label = found[1].decode()
    charset = _charset(label)
    for each in (_SUPERSETS.get(charset, charset), charset):
        with suppress(UnicodeError):
            return body.decode(each), ""
    return body.decode(charset, "replace"), f"Some bytes are not valid {charset}, and show as \ufffd."


def _charset(label: str) -> str:
    """Python's name for a charset. UTF-8 stands in for ASCII, and for one that is not known."""
    with suppress(LookupError, ValueError):
        name = codecs.lookup(label.replace("windows-31j", "cp932").replace("windows-", "cp")).name
        if name != "ascii" and name not in _NOT_CHARSETS:
            b"0000".decode(name, "replace")  # Raises for a codec that is not for text.
            return name
    return "utf-8"


def _checked(text: str) -> Value:
    """Large JSON as text, since building its objects and writing them again would hold up heartbeats."""
    # The parser gives other threads a turn only while it calls Python code.
    json.loads(text, object_hook=_drop, parse_float=_drop, parse_int=_drop, parse_constant=_not_json)
    # A secret is masked only in the spellings that Python would give it.
    respelled = cache(lambda escape: json.dumps(json.loads(f'"{escape}"'), ensure_ascii=False)[1:-1])
    return Value(text=_ESCAPE.sub(lambda found: respelled(found[0]), text), is_json=True)


def _drop(_: object) -> None:
    pass


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


def _media_type(headers: Mapping[str, str]) -> str:
    return headers.get("content-type", "").partition(";")[0].strip().lower()


def _field(headers: Mapping[str, str], name: str) -> Message:
    (message := Message())[name] = headers.get(name, "")
    return message
