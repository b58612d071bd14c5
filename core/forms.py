"""Describe a form to a person, and read their answer to it.

A form is the flat JSON Schema that MCP allows in a question: text, numbers, booleans and choices. It comes
from a server, so nothing here trusts its shape. A workflow decides by `filled` whether an answer counts,
so what it accepts must never change for a history that has been recorded.
"""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

from perdure.core.base import Json, JsonObject
from perdure.core.json_values import mended
from perdure.core.written_values import unique_keys

_YES_OR_NO = {
    **dict.fromkeys(("yes", "y", "true", "ok", "accept", "approve", "done"), True),
    **dict.fromkeys(("no", "n", "false", "decline", "reject"), False),
}
_KINDS = {"boolean": "yes or no", "integer": "a whole number", "number": "a number"}
_DAY = r"\d{4}-\d\d-\d\d"
_FORMATS = {
    "email": ("an email address", r"[^@\s]+@[^@\s]+"),
    "uri": ("a URL", r"[A-Za-z][A-Za-z0-9+.-]*:\S+"),
    "date": ("a date such as 2030-01-31", _DAY),
    "date-time": ("a time such as 2030-01-31T09:30:00Z", _DAY + r"T\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)"),
}
_BOUNDS = (
    ("minimum", "maximum", ""),
    ("minLength", "maxLength", " characters"),
    ("minItems", "maxItems", " of them"),
)


def described(form: JsonObject) -> Iterator[str]:
    """A line for each field, and one that says how to answer."""
    fields, main = _fields(form), _main_field(form)
    for name, field in fields.items():
        need = "required" if name in _required(form) else "optional"
        need = (
            f"{json.dumps(field['default'], ensure_ascii=False)} if left out" if "default" in field else need
        )
        about = field.get("description") or field.get("title")
        yield f"- {name} ({_expected(field)}; {need})" + (f": {about}" if about and about != name else "")
    if len(fields) > 1:
        alone = f", or with {main} alone" if main else ""
        yield f"Answer with a JSON object, such as {_example(form)}{alone}."


def options(form: JsonObject) -> tuple[str, ...]:
    """The answers to choose from, if one word can answer the form."""
    field = _fields(form).get(_main_field(form), {})
    if not _fields(form) or field.get("type") == "boolean":
        return ("yes", "no")
    return tuple(_choices(field))


def filled(form: JsonObject, answer: str | None, args: JsonObject | None = None) -> JsonObject | None:
    """The form's values, from a person's text or arguments, or None if they said no to an empty form.

    With neither, the person has agreed. Raises `ValueError` with the reason if the answer does not fit.
    """
    fields, main = _fields(form), _main_field(form)
    given = _parsed(answer) if args is None and answer is not None else args or {}
    if not isinstance(given, dict):
        if not fields:
            return {} if _value("the answer", {"type": "boolean"}, answer) else None
        if not main:
            raise ValueError(f"the answer must be a JSON object, such as {_example(form)}")
        given = {main: answer}
    # Conductor's clients send their approval beside the values.
    given = {k: v for k, v in given.items() if k in fields or (k, v) != ("approved", True)}
    if unknown := sorted(given.keys() - fields.keys()):
        raise ValueError(f"there is no field {unknown[0][:100]!r}. It has: {', '.join(fields) or 'none'}")
    if not given and fields.get(main, {}).get("type") == "boolean":
        given = {main: True}
    values = {}
    for name, field in fields.items():
        if given.get(name) is not None:
            values[name] = _value(name, field, given[name])
        elif field.get("default") is not None:
            with suppress(ValueError):  # A default that does not fit is the server's fault, and left to it.
                values[name] = _value(name, field, field["default"])
        elif name in _required(form):
            raise ValueError(f"{name} is required, and must be {_expected(field)}")
    return values


def _value(name: str, field: JsonObject, given: Json) -> Json:
    """A value in the field's type. Text stands for any type, since people answer in text."""
    kind, value = field.get("type"), given
    if kind == "boolean":
        value = _YES_OR_NO.get(given.strip().lower()) if isinstance(given, str) else given
        fits = isinstance(value, bool)
    elif kind in ("integer", "number"):
        value = _parsed(given) if isinstance(given, str) else given
        fits = _is_number(value) and (kind == "number" or value == int(value))
        value = int(value) if fits and kind == "integer" else value
    elif kind == "array":
        if isinstance(given, str) and not isinstance(value := _parsed(given), list):
            value = [part.strip() for part in given.split(",") if part.strip()]
        value = [_text(field, item) for item in value] if isinstance(value, list) else [None]
        fits = None not in value
    else:
        fits = (value := _text(field, given)) is not None
    if fits:
        size = value if _is_number(value) else 0 if isinstance(value, bool) else len(value)
        fits = all(low <= size <= high for low, high, _ in _bounds(field))
    if not fits:
        raise ValueError(f"{name} must be {_expected(field)}")
    return value


def _text(field: JsonObject, given: Json) -> str | None:
    """The text, or the choice that it names by value or by title. None if it does not fit."""
    if not isinstance(given, str):
        return None
    if (choices := _choices(field)) and given not in choices:
        word = given.strip().casefold()
        named = [value for value, title in choices.items() if word in (value.casefold(), title.casefold())]
        return named[0] if len(named) == 1 else None
    if (format := str(field.get("format"))) in _FORMATS:
        if not re.fullmatch(_FORMATS[format][1], given := given.strip()):
            return None
        try:
            if format.startswith("date"):
                datetime.fromisoformat(given)
        except ValueError:
            return None
    return str(given)


def _expected(field: JsonObject) -> str:
    choices = (value if title == value else f"{value} ({title})" for value, title in _choices(field).items())
    what = _KINDS.get(str(field.get("type"))) or _FORMATS.get(str(field.get("format")), ("text",))[0]
    if field.get("type") == "array":
        what = f"a list from {', '.join(choices) or 'any text'}"
    elif _choices(field):
        what = f"one of {', '.join(choices)}"
    for low, high, unit in _bounds(field):
        limits = [f"at least {low}"] * (low > -math.inf) + [f"at most {high}"] * (high < math.inf)
        what += f", {' and '.join(limits)}{unit}"
    return what


def _bounds(field: JsonObject) -> Iterator[tuple[float, float, str]]:
    for least, most, unit in _BOUNDS:
        low, high = field.get(least), field.get(most)
        if _is_number(low) or _is_number(high):
            yield (
                field[least] if _is_number(low) else -math.inf,
                field[most] if _is_number(high) else math.inf,
                unit,
            )


def _choices(field: JsonObject) -> dict[str, str]:
    """The title of each allowed value."""
    source = field["items"] if isinstance(field.get("items"), dict) else field
    values, titles = _listed(source.get("enum")), _listed(source.get("enumNames"))
    pairs = list(zip(values, titles if len(titles) == len(values) else values, strict=True))
    for option in _listed(source.get("oneOf") or source.get("anyOf")):
        if isinstance(option, dict):
            pairs.append((option.get("const"), option.get("title")))
    return {value: str(title or value) for value, title in pairs if isinstance(value, str)}


def _fields(form: JsonObject) -> dict[str, JsonObject]:
    properties = form.get("properties")
    listed = properties.items() if isinstance(properties, dict) else ()
    return {name: field if isinstance(field, dict) else {} for name, field in listed}


def _required(form: JsonObject) -> list[str]:
    """The fields that a person has to fill in."""
    required = _listed(form.get("required"))
    return [
        name for name, field in _fields(form).items() if name in required and field.get("default") is None
    ]


def _main_field(form: JsonObject) -> str:
    """The field that plain text answers: the only one, or the only one that must be filled in."""
    candidates = _required(form) or list(_fields(form))
    return candidates[0] if len(candidates) == 1 else ""


def _example(form: JsonObject) -> str:
    names = _required(form) or list(_fields(form))[:2]
    return "{" + ", ".join(f"{json.dumps(name, ensure_ascii=False)}: …" for name in names) + "}"


def _listed(value: Json) -> list[Json]:
    return value if isinstance(value, list) else []


def _is_number(value: Json) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _parsed(text: str) -> Json:
    # A bound on nesting, since a `RecursionError` would depend on the stack of whoever asks.
    if text.count("[") + text.count("{") < 100:
        with suppress(ValueError):
            return mended(json.loads(text, object_pairs_hook=unique_keys))
    return None
