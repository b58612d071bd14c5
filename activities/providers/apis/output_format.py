"""Decide whether, and how strictly, a server is asked to enforce an output schema."""

from perdure.core.base import Json, JsonObject
from perdure.core.model import RequestConfig
from perdure.core.providers import Dialect

_STRICT_KEYWORDS = frozenset(
    {"type", "title", "description", "enum", "const", "properties", "required", "additionalProperties"}
    | {"items", "anyOf", "$defs", "$ref", "minimum", "maximum", "minItems", "maxItems"}
)


class _NotStrict(Exception):
    """The schema uses something that strict mode refuses."""


def output_format(config: RequestConfig, dialect: Dialect) -> JsonObject | None:
    """The `name`, `schema` and `strict` to send, or None to rely on the system text alone."""
    schema = config.output_schema
    if not schema or schema.get("type") != "object" or dialect.schema == "never":
        return None
    if config.tools and dialect.schema == "without_tools":
        return None
    try:
        return {"name": "output", "schema": _closed(schema), "strict": True}
    except _NotStrict:
        return {"name": "output", "schema": schema, "strict": False}


def closed_for_claude(config: RequestConfig, dialect: Dialect) -> JsonObject | None:
    """The schema for the Messages API, which has only a strict mode, or None if that cannot express it.

    Limits that the API does not enforce move into descriptions.
    """
    from anthropic import transform_schema

    if not (wanted := output_format(config, dialect)) or _has_free_keys(config.output_schema):
        return None
    try:
        return transform_schema(wanted["schema"])
    except (ValueError, TypeError, AttributeError):
        return None


def _has_free_keys(schema: Json) -> bool:
    """Whether an object in the schema takes keys that it does not name, which strict mode would forbid."""
    if isinstance(schema, list):
        return any(map(_has_free_keys, schema))
    if not isinstance(schema, dict):
        return False
    kind = schema.get("type")
    is_object = kind == "object" or (isinstance(kind, list) and "object" in kind)
    is_open = schema.get("additionalProperties", not schema.get("properties")) is not False
    return (is_object and (is_open or "patternProperties" in schema)) or _has_free_keys([*schema.values()])


def _closed(schema: Json) -> JsonObject:
    """Forbid unnamed properties throughout. What fits the result also fits the original."""
    if not isinstance(schema, dict) or schema.keys() - _STRICT_KEYWORDS:
        raise _NotStrict
    if not schema.keys() & {"type", "anyOf", "$ref"} or ("$ref" in schema and len(schema) > 1):
        raise _NotStrict
    closed = dict(schema)
    types = schema.get("type", [])
    if "object" in types:
        names = set(schema.get("properties", ()))
        is_open = schema.get("additionalProperties", False) is not False
        if not names or is_open or names != set(schema.get("required", ())):
            raise _NotStrict
        closed["additionalProperties"] = False
    if "array" in types:
        closed["items"] = _closed(schema.get("items"))
    if "anyOf" in schema:
        closed["anyOf"] = [_closed(option) for option in schema["anyOf"]]
    for keyword in schema.keys() & {"properties", "$defs"}:
        closed[keyword] = {name: _closed(part) for name, part in schema[keyword].items()}
    return closed
