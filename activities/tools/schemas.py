"""Check values against raw JSON Schemas."""

from collections.abc import Callable, Iterator
from itertools import chain, repeat
from typing import Any, cast

from perdure.core.base import Json, JsonObject
from perdure.core.errors import DefinitionError
from perdure.core.limits import MAX_JSON_DEPTH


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
    validator = kind(schema, registry=referencing.Registry())

    def problems(value: Json) -> str:
        try:
            found = [
                f"{'.'.join(map(str, error.absolute_path)) or 'value'}: {error.message[:300]}"
                for error in validator.iter_errors(value)
            ]
        except referencing.exceptions.Unresolvable as error:
            return f"{owner} refers to {error.ref!r}, which is outside the schema"
        return "; ".join(found[:10])

    return problems


def unknown_keys(schema: JsonObject, value: Json) -> Iterator[str]:
    """Report keys, at any depth, that the schema does not name and that a parser would drop in silence."""

    def choices(part: Any, depth: int = 0) -> list[JsonObject]:
        """The schemas of which a value must fit one, with references and unions followed."""
        if not isinstance(part, dict) or "allOf" in part or depth > MAX_JSON_DEPTH:
            return [{}]
        if "$ref" in part:
            folder, _, name = str(part["$ref"]).removeprefix("#/").partition("/")
            return choices(schema.get(folder, {}).get(name), depth + 1)
        union = part.get("anyOf") or part.get("oneOf")
        return [each for branch in union for each in choices(branch, depth + 1)] if union else [part]

    def in_object(part: JsonObject, value: JsonObject, path: str) -> Iterator[str]:
        named, others = part.get("properties", {}), part.get("additionalProperties")
        for key, item in value.items():
            if key in named or others or "properties" not in part or "patternProperties" in part:
                yield from check(named.get(key, others), item, f"{path}{key}.")
            else:
                yield f"{path}{key[:100]}: there is no such field. The fields are {', '.join(named)[:500]}"

    def in_array(part: JsonObject, value: list[Json], path: str) -> Iterator[str]:
        parts = chain(part.get("prefixItems", ()), repeat(part.get("items")))
        for index, (item, own) in enumerate(zip(value, parts, strict=False)):
            if isinstance(item, dict | list):
                yield from check(own, item, f"{path}{index}.")

    def check(part: Any, value: Json, path: str) -> list[str]:
        if not (isinstance(value, dict | list) and part):
            return []
        kind, within = ("object", in_object) if isinstance(value, dict) else ("array", in_array)
        fitting = (each for each in choices(part) if kind in each.get("type", kind))
        return min((list(within(each, cast(Any, value), path)) for each in fitting), key=len, default=[])

    yield from check(schema, value, "")
