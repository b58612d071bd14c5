"""Read and write JSON that holds integers of more digits than Python and pydantic will convert.

A `Value` holds such a number bare, and Python callers get an `int`. In any other JSON it is a string of
digits, since most parsers would fail on it or round it. The interpreter's own limit is never changed.
"""

import decimal
import json
import sys

from pydantic_core import SchemaSerializer, core_schema, to_json, to_jsonable_python

from perdure.core.base import Json
from perdure.core.json_values import map_leaves

PLAIN_DIGITS = 4_300
_MAX_DIGITS = 200_000
"""A longer number stays a string of digits, because converting it would hold up every thread."""
SMALLEST_LONG: int = 10**PLAIN_DIGITS


class LongInt(int):
    """An integer that can be printed whatever its length. Pydantic writes it as a string of digits."""

    __pydantic_serializer__ = SchemaSerializer(
        core_schema.any_schema(
            serialization=core_schema.plain_serializer_function_ser_schema(repr, when_used="json")
        )
    )

    def __repr__(self) -> str:
        return to_json(int(self)).decode()


def read_integer(digits: str) -> int | str:
    """The number that a JSON integer spells. Give it to Python's parser as `parse_int`."""
    if len(digits) > _MAX_DIGITS:
        return digits
    number = -_from_digits(digits[1:]) if digits.startswith("-") else _from_digits(digits)
    return LongInt(number) if abs(number) >= SMALLEST_LONG else number


def _from_digits(digits: str) -> int:
    if len(digits) <= sys.int_info.str_digits_check_threshold:
        return int(digits)
    half = len(digits) // 2
    return int(_from_digits(digits[:-half]) * 10**half + _from_digits(digits[-half:]))


def writable(number: int) -> int | str:
    """A plain `int`, which `to_json` writes bare, or the digits of one that is too long even for that."""
    if number.bit_length() < _MAX_DIGITS * 3.3:
        return int(number)
    with decimal.localcontext(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX):
        return str(_as_decimal(number))


def _as_decimal(number: int) -> decimal.Decimal:
    """Convert by halves. In one step, the time would grow with the square of the length."""
    if (half := number.bit_length() // 2) < 1_000:
        return decimal.Decimal(number)
    high = number >> half
    return _as_decimal(high) * decimal.Decimal(2) ** half + _as_decimal(number - (high << half))


def loads(text: str) -> Json:
    """`json.loads`, for integers of any length."""
    if sys.get_int_max_str_digits() == PLAIN_DIGITS:
        try:
            return json.loads(text)
        except json.JSONDecodeError:
            raise
        except ValueError:
            pass
    return json.loads(text, parse_int=read_integer)


def jsonable(value: object) -> Json:
    """A typed value as JSON values that any writer takes: NaN as null, and a long integer as its digits."""

    def short(leaf: Json) -> Json:
        return repr(LongInt(leaf)) if isinstance(leaf, int) and abs(leaf) >= SMALLEST_LONG else leaf

    return map_leaves(to_jsonable_python(value, inf_nan_mode="null"), short)


def dumps(value: Json, indent: int | None = None) -> str:
    """`json.dumps` without ASCII escapes, for integers of any length."""
    try:
        return json.dumps(value, ensure_ascii=False, indent=indent)
    except ValueError:
        bare = map_leaves(value, lambda leaf: int(leaf) if isinstance(leaf, LongInt) else leaf)
        return to_json(bare, indent=indent).decode()
