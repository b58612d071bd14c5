"""Check values against raw JSON Schemas."""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cache
from typing import Any

from perdure.core.base import Json, JsonObject
from perdure.core.errors import DefinitionError
from perdure.core.near_arguments import doubts_about


def schema_checker(schema: JsonObject, owner: str) -> Callable[[Json], str]:
    """Return a function that lists what is wrong with a value, or returns an empty string."""
    import jsonschema
    import referencing.exceptions

    if not isinstance(schema.get("$schema", ""), str):
        raise DefinitionError(f"{owner} is not a valid JSON Schema: its `$schema` must be text.")
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise DefinitionError(
            f"{owner} is not a valid JSON Schema at {error.json_path}: {error.message}."
        ) from None
    # With the default registry, a `$ref` would be fetched from any URL or file.
    validator = _as_meant(kind)(schema, registry=referencing.Registry())

    def problems(value: Json) -> str:
        try:
            found = [
                f"{'.'.join(map(str, error.absolute_path)) or 'value'}: {error.message[:300]}"
                for error in validator.iter_errors(value)
            ]
        except referencing.exceptions.Unresolvable as error:
            return f"{owner} refers to {error.ref!r}, which is outside the schema"
        return "; ".join([*found[:10], *doubts_about(schema, value)]) if found else ""

    return problems


@cache
def _as_meant(kind: Any) -> Any:
    """A validator class that knows OpenAPI's `nullable`, and that 19.99 is a multiple of 0.01."""
    import jsonschema

    def multiple_of(validator: Any, step: float, value: Json, schema: JsonObject) -> Iterator[Any]:
        is_exact = (
            type(value) is float and math.isfinite(value) and not Fraction(repr(value)) % Fraction(repr(step))
        )
        yield from () if is_exact else kind.VALIDATORS["multipleOf"](validator, step, value, schema)

    def typed(validator: Any, types: Json, value: Json, schema: JsonObject) -> Iterator[Any]:
        if value is not None or schema.get("nullable") is not True:
            yield from kind.VALIDATORS["type"](validator, types, value, schema)

    return jsonschema.validators.extend(kind, {"multipleOf": multiple_of, "type": typed})  # type: ignore[no-untyped-call]
