"""Read JSON that a person typed, refusing anything that would not reach a tool exactly as it reads."""

import json
import math
from contextlib import suppress
from decimal import Decimal, InvalidOperation

from perdure.core.base import Json, JsonObject
from perdure.core.errors import DefinitionError
from perdure.core.written_values import unique_keys as unique_keys


def read_json(text: str | bytes, what: str, *, may_round: bool = False) -> Json:
    """Parse JSON strictly, or raise a `DefinitionError` that begins with `what`.

    Duplicate keys are refused. So are numbers with more digits than a float holds, unless `may_round`.
    """
    decimal = float if may_round else _exact
    try:
        return json.loads(text, object_pairs_hook=unique_keys, parse_float=decimal, parse_constant=_exact)
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at line {error.lineno}, column {error.colno}"
    except RecursionError:
        problem = "it is nested too deeply"
    except ValueError as error:
        problem = str(error)
    raise DefinitionError(f"{what} cannot be read as JSON: {problem}.")


def read_object(text: str, what: str) -> JsonObject:
    """Like `read_json`, but the value must be a JSON object."""
    if not isinstance(value := read_json(text, what), dict):
        raise DefinitionError(f'{what} must be a JSON object, such as {{"name": "value"}}.')
    return value


def _exact(text: str) -> float:
    number = float(text)
    with suppress(InvalidOperation):  # An exponent too large even for a decimal.
        if math.isfinite(number) and Decimal(repr(number)) == Decimal(text):
            return number
    raise ValueError(f"the number {text[:50]} would become {number}; shorten it, or put it in quotes")
