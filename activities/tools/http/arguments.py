"""Place a model's arguments in a request's path, query and body, where they stay data."""

import json
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode

from perdure.activities.tools.function import InvalidArguments
from perdure.activities.tools.network.credentials import REFERENCE, split_url
from perdure.core.base import Json, JsonObject, encodable
from perdure.core.errors import DefinitionError
from perdure.core.remote_tools import HttpSpec

_SLOT = re.compile(r"(?<!\$)\{([^\W\d][\w.-]*)\}")
_DOT_SEGMENT = re.compile(r"(^|[/\\])\s*\.\.?\s*($|[/\\;?#\x00])")
_BODILESS = ("GET", "HEAD", "DELETE", "OPTIONS")
_FORM = "application/x-www-form-urlencoded"
_OPEN_ENDED = {"additionalProperties", "patternProperties", "unevaluatedProperties", "$ref"}
_OPEN_ENDED |= {"allOf", "anyOf", "oneOf", "if", "dependentSchemas"}
_MAX_URL_CHARS = 32_000


@dataclass(frozen=True)
class Placed:
    """The parts of a request, with one call's arguments filled in."""

    url: str
    """The template with its slots filled. Its `${NAME}` references are all the author's."""
    query: str
    body: bytes | None


class Layout:
    """Where each argument of one tool goes."""

    def __init__(self, owner: str, url: str, spec: HttpSpec) -> None:
        self._url = url
        self._spec = spec
        self.slots = tuple(dict.fromkeys(_SLOT.findall(url)))
        self._media = spec.content_type.partition(";")[0].strip().lower()
        default = "query" if spec.method in _BODILESS else "body"
        self._rest_is_body = spec.body_argument is None and (spec.arguments_in or default) == "body"
        declared = spec.input_schema.get("properties")
        self._declared = set(declared) if isinstance(declared, dict) else set()
        self._is_closed = bool(self._declared) and not _OPEN_ENDED & spec.input_schema.keys()

        parts = split_url(url)
        if any(slot.start() < parts.end("host") for slot in _SLOT.finditer(url)):
            raise DefinitionError(
                f"{owner} has a slot in the host of its URL, so a model could send the request anywhere. "
                "Put slots in the path or the query."
            )
        if re.search(r"[{}]", REFERENCE.sub("", _SLOT.sub("", parts["path"]))):
            raise DefinitionError(f"The path of {owner} has a brace that opens no slot. Write {{name}}.")
        placed = (*self.slots, *spec.query_arguments, *filter(None, [spec.body_argument]))
        if self._is_closed and (unknown := [name for name in placed if name not in self._declared]):
            raise DefinitionError(
                f"{owner} places the argument {unknown[0]!r}, which its input_schema lacks. "
                "Add it to the properties, or correct the name."
            )
        if self._rest_is_body and not (is_json(self._media) or self._media == _FORM):
            raise DefinitionError(
                f"{owner} cannot write its arguments as {self._media}. Use JSON or a form, "
                "or name the argument that holds the whole body in body_argument."
            )

    @property
    def schema(self) -> JsonObject:
        """The declared schema, or else one that asks for the arguments that have a place."""
        if self._declared or _OPEN_ENDED & self._spec.input_schema.keys():
            return self._spec.input_schema
        required = [*self.slots, *filter(None, [self._spec.body_argument])]
        properties = {name: {"type": "string"} for name in (*required, *self._spec.query_arguments)}
        schema = {"type": "object", **self._spec.input_schema, "properties": properties}
        return {**schema, "required": required} if required else schema

    def place(self, args: JsonObject) -> Placed:
        """Build the request's parts, or raise `InvalidArguments`."""
        if self._is_closed and (unknown := sorted(args.keys() - self._declared)):
            raise InvalidArguments(
                f"There is no argument {unknown[0][:100]!r}. Use only: {', '.join(sorted(self._declared))}."
            )
        rest = {name: value for name, value in args.items() if name not in self.slots}
        body = None
        if self._rest_is_body:
            fields = [name for name in rest if name not in self._spec.query_arguments]
            body = self._body({name: rest.pop(name) for name in fields})
        elif self._spec.body_argument in rest:
            body = self._body(rest.pop(self._spec.body_argument))
        url, query = self._filled(args), _form(rest)
        refuse_overrides(url, query)
        if len(url) + len(query) > _MAX_URL_CHARS:
            raise InvalidArguments(f"The arguments make a URL of over {_MAX_URL_CHARS:,} characters.")
        return Placed(url, query, body)

    def _filled(self, args: JsonObject) -> str:
        def fill(slot: re.Match[str]) -> str:
            value = args.get(slot[1])
            if value is None or isinstance(value, dict | list):
                raise InvalidArguments(f"{slot[1]}: a string or a number is required.")
            return quote(_text(value), safe="")

        route, mark, query = self._url.partition("?")
        segments = []
        for template in route.split("/"):
            segment = _SLOT.sub(fill, template)
            slots = _SLOT.findall(template)
            # The whole segment is checked too: `{a}{b}` and `.{ext}` can spell dots that no value holds.
            if slots and any(map(_leaves_route, (segment, *(_text(args[name]) for name in slots)))):
                raise InvalidArguments(
                    f"{', '.join(slots)}: a path cannot take an empty value, or '.' or '..' as a segment."
                )
            segments.append(segment)
        return "/".join(segments) + mark + _SLOT.sub(fill, query)

    def _body(self, value: Json) -> bytes:
        if is_json(self._media):
            return _json(value).encode()
        return (_form(value) if self._media == _FORM and isinstance(value, dict) else _text(value)).encode()


def refuse_overrides(url: str, query: str) -> None:
    """Raise `InvalidArguments` if `query` repeats a field of the URL's own. Most servers take the last."""
    fixed = {name.lower() for name, _ in parse_qsl(url.partition("?")[2], keep_blank_values=True)}
    for name, _ in parse_qsl(query, keep_blank_values=True):
        if {name.lower(), name.lower().partition("[")[0]} & fixed:
            raise InvalidArguments(f"{name[:100]}: the tool sets this itself. Leave it out.")


def is_json(media_type: str) -> bool:
    return media_type.endswith(("/json", "+json"))


def _leaves_route(value: str) -> bool:
    # A proxy and the server behind it may each decode once more.
    for _ in range(4):
        if _DOT_SEGMENT.search(value):
            return True
        value = unquote(value)
    return not value.strip(" /\\")


def _form(fields: JsonObject) -> str:
    pairs = [
        (encodable(name), _text(item))
        for name, value in fields.items()
        for item in (value if isinstance(value, list) else [value])
        if item is not None
    ]
    return urlencode(pairs, quote_via=quote)


def _text(value: Any) -> str:
    return encodable(value) if isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    try:
        return encodable(json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")))
    except ValueError:
        raise InvalidArguments("NaN and Infinity are not JSON numbers.") from None
