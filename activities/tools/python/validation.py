"""Read JSON values as a user's Python types."""

import re
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import to_json

from perdure.core.base import Json
from perdure.core.json_values import map_leaves
from perdure.core.long_integers import PLAIN_DIGITS, LongInt, read_integer

_LONG = b"0" * (PLAIN_DIGITS + 1)
_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_INTEGER = re.compile(r"-?[0-9]+")


def validated(kind: TypeAdapter[Any] | type[BaseModel], value: Json) -> Any:
    """The value as that type, by pydantic's rules for JSON. Raises `ValidationError`.

    Those rules stop at 4,300 digits. A longer integer may be a number or a string of digits.
    """
    adapter = kind.validator if isinstance(kind, TypeAdapter) else kind.__pydantic_validator__
    text = to_json(value)
    if _LONG not in text.translate(_AS_ZEROS):
        return adapter.validate_json(text)
    try:
        typed = adapter.validate_python(value)
    except ValidationError as error:
        refused = (each["input"] for each in error.errors() if each["type"] == "int_parsing_size")
        long = {digits for digits in refused if isinstance(digits, str) and _INTEGER.fullmatch(digits)}
        numbers = map_leaves(value, lambda leaf: read_integer(leaf) if leaf in long else leaf)
        typed = adapter.validate_python(numbers)
    return LongInt(typed) if type(typed) is int else typed
