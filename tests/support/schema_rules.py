"""What each provider refuses in a tool's schema, as its users have reported it."""

import re

from jsonschema import Draft202012Validator

GEMINI_FIELDS = {
    "type",
    "description",
    "enum",
    "items",
    "properties",
    "required",
    "anyOf",
    "format",
    "nullable",
}
GEMINI_FIELDS |= {"minimum", "maximum", "minItems", "maxItems", "minLength", "maxLength", "pattern"}


def parts(schema):
    """A schema and every schema within it."""
    yield schema
    if isinstance(schema, dict):
        for keyword in ("properties", "$defs"):
            for part in (schema.get(keyword) or {}).values():
                yield from parts(part)
        for keyword in ("anyOf", "oneOf", "allOf", "prefixItems"):
            for part in schema.get(keyword) or ():
                yield from parts(part)
        for keyword in ("items", "additionalProperties"):
            if isinstance(schema.get(keyword), dict):
                yield from parts(schema[keyword])


def refusal(server, schema):
    """Why this server refuses the schema, or None."""
    if not Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid(schema):
        return "the schema must match draft 2020-12"
    if schema.get("type") != "object" or schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not", "$ref"}:
        return "the top level must be a plain object"
    if "properties" not in schema:
        return "object schema missing properties"
    for part in parts(schema):
        if not isinstance(part, dict):
            return "boolean schemas are not supported"
        if "$ref" in part and part["$ref"].removeprefix("#/$defs/") not in schema.get("$defs", ()):
            return "a reference leads nowhere"
        if reason := next((reason for reason, applies in RULES[server](part).items() if applies), None):
            return reason
    return None


def _openai(part):
    return {
        "array schema missing items": "array" in part.get("type", ()) and "items" not in part,
        "regex lookaround is not supported": re.search(r"\(\?<?[=!]", part.get("pattern", "")),
    }


def _anthropic(part):
    names = part.get("properties", ())
    return {"property keys should match": not all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", n) for n in names)}


def _gemini(part):
    kind = part.get("type")
    return {
        "unknown name": part.keys() - GEMINI_FIELDS,
        "any_of must be the only field set": "anyOf" in part and len(part) > 1,
        "a type must be specified": "anyOf" not in part and not isinstance(kind, str),
        "items: missing field": (kind == "array") != ("items" in part),
        "only allowed for OBJECT type": kind != "object" and part.keys() & {"properties", "required"},
        "property is not defined": set(part.get("required", ())) - set(part.get("properties", ())),
        "enum takes text": any(
            kind != "string" or not isinstance(v, str) or not v for v in part.get("enum", ())
        ),
        "format is not supported": part.get("format", "enum") not in ("enum", "date-time"),
    }


def _xai(part):
    refused = {"minLength", "maxLength", "minItems", "maxItems", "minContains", "maxContains", "allOf"}
    return {
        "invalid arguments passed to the model": part.keys() & refused,
        "boolean schemas are not supported": isinstance(part.get("additionalProperties"), bool),
        "a slash in an enum": any("/" in str(value) for value in part.get("enum", ())),
    }


def _mistral(part):
    return {"failed to compile JSON schema": part.keys() & {"$id", "$schema", "$ref"}}


def _llamacpp(part):
    return {
        "pattern must start with ^ and end with $": not re.fullmatch(r"\^.*\$", part.get("pattern", "^$")),
        "unrecognized schema": not part.keys() & {"type", "anyOf", "enum"},
        "failed to parse grammar": max(part.get("maxLength", 0), part.get("maxItems", 0)) >= 2_000,
    }


def _ollama(part):
    return {
        "cannot unmarshal array into type": isinstance(part.get("type"), list),
        "cannot unmarshal into enum": not all(isinstance(value, str) for value in part.get("enum", ())),
    }


RULES = {
    "openai": _openai,
    "anthropic": _anthropic,
    "gemini": _gemini,
    "xai": _xai,
    "mistral": _mistral,
    "llamacpp": _llamacpp,
    "ollama": _ollama,
}
