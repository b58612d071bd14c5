"""Rewrite a tool's JSON Schema into one that its provider takes.

A provider refuses the whole request over one keyword of one tool. So a schema is reduced to a plain
core, and then to the part of that core which the provider knows. What is removed is said in the nearest
description, and calls are still checked against the original.

The rewrite accepts whatever the original does. It is narrower only in three places, where a provider
insists on a type that the original leaves open:

- `properties` or `items` without a `type` are taken to mean an object or an array.
- A value of any type may be a list, but not a list of lists.
- In a union of all the arguments, an argument keeps its type in the forms that do not mention it.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from perdure.core.base import Json, JsonObject, slug

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_SIZES = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_ANNOTATIONS = ("title", "description", "default", "examples")
_BY_TYPE: dict[str, tuple[str, ...]] = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "integer": _BOUNDS,
    "number": _BOUNDS,
    "boolean": (),
    "object": ("properties", "required", "additionalProperties", "minProperties", "maxProperties"),
    "array": ("items", "minItems", "maxItems", "uniqueItems"),
    "null": (),
}
_TYPED_KEYWORDS = frozenset().union(*_BY_TYPE.values())
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object", list: "array"}
_PLAIN_VALUES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(_BOUNDS, (int, float)),
    **dict.fromkeys(_SIZES, (int,)),
    **dict.fromkeys(("title", "description", "pattern", "format"), (str,)),
    **dict.fromkeys(("enum", "examples"), (list,)),
    "uniqueItems": (bool,),
    "default": (*_TYPE_OF, type(None)),
}
"""The core's keywords that hold no schema, and what their values must be."""
_REWRITTEN = re.compile(
    r"type|nullable|const|required|(additionalP|p)roperties|(additionalI|prefixI|i)tems|(any|one|all)Of"
    r"|\$.*|x-.*|id|definitions|discriminator"
)
"""Keywords that are either rewritten one by one or tell a model nothing."""
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_UNPORTABLE_REGEX = re.compile(r"\(\?[^:]|\\[\dkpPAZzG]|[*+?}]\+|\[\[|--|&&|~~|\|\|")
"""Look-around, back-references, and whatever else regex engines disagree on."""
_ANY_ITEM: list[JsonObject] = [{"type": name} for name in ("string", "number", "boolean", "object", "null")]
_DEPTHS = (48, 16, 10, 7, 5, 3, 2, 1)
"""How deep to go, tried in turn until the result is of a sensible size."""


@dataclass(frozen=True)
class _Limits:
    """What one provider takes."""

    keywords: frozenset[str]
    typed: bool = True
    """Every schema must have exactly one type or be a union of such, and none may be a `$ref`."""
    bare_unions: bool = False
    """`anyOf` must be the only keyword of its schema."""
    names: str = ".*"
    """The pattern of property names."""
    choices: str | None = None
    """The pattern of an enum's values, if they must be text."""
    largest_size: float = 100
    """Servers that compile a schema to a grammar spell out every repetition."""


_LEAST = frozenset({"type", "description", "enum", "anyOf", "properties", "required", "items"})
_CORE = _LEAST | _TYPED_KEYWORDS | {"$ref", *_ANNOTATIONS}
_OPENAI = _Limits(_CORE, typed=False, largest_size=float("inf"))
_ANTHROPIC = replace(_OPENAI, names=r"[A-Za-z0-9_.-]{1,64}")
_GEMINI = _Limits(_LEAST | {"minimum", "maximum", "minItems", "maxItems"}, bare_unions=True, choices=".+")
_XAI = _Limits(_LEAST | {"minimum", "maximum"}, choices="[^/]*")
_OLLAMA = _Limits(_LEAST, choices=".*")  # It drops other keywords in silence.
_GRAMMAR = _Limits(_CORE - {"pattern"})
"""For llama.cpp, and for any server that is not known to take more."""
_SERVERS = {
    "anthropic": _ANTHROPIC,
    "gemini": _GEMINI,
    "xai": _XAI,
    "ollama": _OLLAMA,
    "llamacpp": _GRAMMAR,
    "vllm": _GRAMMAR,
}
_MODELS = (
    ("claude|anthropic|sonnet|opus|haiku", _ANTHROPIC),
    ("gemini|^google/", _GEMINI),
    ("grok", _XAI),
    (r"(^|[/:.])(gpt-\d|o\d|chatgpt|codex)", _OPENAI),
)
"""Behind a router or a proxy, the model's name says whose rules apply."""


def portable(schema: JsonObject, provider: str, model: str, *, is_output: bool = False) -> JsonObject:
    """The schema of a tool's arguments as this provider takes it. `provider` is a profile's name.

    With `is_output` it is the schema of an answer. Servers know more keywords there, and enforce them:
    without its `additionalProperties`, a mapping could only be empty.
    """
    by_model = (limits for names, limits in _MODELS if re.search(names, model, re.IGNORECASE))
    limits = _SERVERS.get(provider) or next(by_model, _OPENAI if provider == "azure" else _GRAMMAR)
    limits = _GRAMMAR if is_output and limits.typed else limits
    result: JsonObject = json.loads(_rewritten(_json(schema), limits))
    return result


@lru_cache(maxsize=1_024)
def _rewritten(text: str, limits: _Limits) -> str:
    """Cached, since every run of an agent sends the same tools."""
    schema = json.loads(text)
    for depth in _DEPTHS:
        with suppress(_TooLarge):
            return _json(_Rewrite(schema, limits, depth, 2_000 + len(text) // 4).result())
    return _json(_told({"type": "object", "properties": {}}, "schema", schema))


class _TooLarge(Exception):
    """Writing out references and unions has multiplied the schema."""


class _Rewrite:
    """One attempt at one schema. `_plain` reduces it to the core, and `_fitted` to the provider's part."""

    def __init__(self, root: JsonObject, limits: _Limits, depth: int, budget: int) -> None:
        self._root = root
        self._limits = limits
        self._depth = depth
        self._budget = budget
        self._kept: dict[str, str] = {}
        """The references that stay references, and their names in `$defs`."""

    def result(self) -> JsonObject:
        root = _one_object(self._plain(self._root, (), inline=True))
        result = self._fitted(root) | {"type": "object"}
        result.setdefault("properties", {})
        definitions: JsonObject = {}
        while waiting := [(ref, name) for ref, name in self._kept.items() if name not in definitions]:
            for ref, name in waiting:
                definitions[name] = self._fitted(self._plain(self._target(ref), (ref,), inline=True))
        return result | ({"$defs": definitions} if definitions else {})

    def _spend(self) -> None:
        self._budget -= 1
        if self._budget < 0:
            raise _TooLarge

    def _plain(self, schema: Json, path: tuple[str, ...], *, inline: bool = False) -> JsonObject:
        """Reduce any draft, however malformed, to the core. `path` has the references on the way here."""
        self._spend()
        if not isinstance(schema, dict):
            return {}
        if len(path) > self._depth:
            return _outline(schema)
        inner = (*path, "")
        node = _own_keywords(schema)
        node = _both(node, self._object(schema, inner))
        node = _both(node, self._array(schema, inner))
        if isinstance(ref := schema.get("$ref"), str):
            node = _both(node, self._referred(ref, path, inline))
        for part in _listed(schema.get("allOf")):
            node = _both(node, self._plain(part, inner, inline=True))
        for keyword in ("anyOf", "oneOf"):
            if options := [option for option in _listed(schema.get(keyword)) if option is not False]:
                node = _both(node, {"anyOf": [self._plain(each, inner, inline=inline) for each in options]})
        return node

    def _object(self, schema: JsonObject, path: tuple[str, ...]) -> JsonObject:
        node: JsonObject = {}
        required = [name for name in _listed(schema.get("required")) if isinstance(name, str)]
        if isinstance(declared := schema.get("properties"), dict):
            node["properties"] = {k: self._plain(v, path) for k, v in declared.items() if v is not False}
            required += [k for k, v in declared.items() if isinstance(v, dict) and v.get("required") is True]
        if required:
            node["required"] = _distinct(required)
        others = schema.get("additionalProperties")
        if isinstance(others, bool | dict):
            others = others if isinstance(others, bool) else self._plain(others, path)
            if "patternProperties" in schema:
                return _told(node, "additionalProperties", others)
            node["additionalProperties"] = others
        return node

    def _array(self, schema: JsonObject, path: tuple[str, ...]) -> JsonObject:
        """A tuple becomes a list of any of its members."""
        first, rest = schema.get("prefixItems"), schema.get("items")
        if isinstance(rest, list):
            first, rest = rest, schema.get("additionalItems")
        members = [self._plain(member, path) for member in _listed(first)]
        if not members:
            return {} if rest is None else {"items": self._plain(rest, path)}
        most = schema.get("maxItems")
        is_closed = rest is False or (isinstance(most, int) and most <= len(members))
        kinds = _distinct(members if is_closed else [*members, self._plain(rest, path)])
        node = {"items": _either(kinds)} | ({"maxItems": len(members)} if rest is False else {})
        return _told(node, "items in order", members) if len(kinds) > 1 else node

    def _referred(self, ref: str, path: tuple[str, ...], inline: bool) -> JsonObject:
        target, name = self._target(ref), slug(ref.rpartition("/")[2], 64) or "arguments"
        if not isinstance(target, dict):
            return {}
        if not (inline or self._limits.typed):
            while ref not in self._kept and name in self._kept.values():
                name += "_"
            return {"$ref": f"#/$defs/{self._kept.setdefault(ref, name)}"}
        if path.count(ref) > 1:
            return _told(_outline(target), "nested in the same form as the enclosing", name)
        return self._plain(target, (*path, ref), inline=inline)

    def _target(self, ref: str) -> Json:
        """What a reference points to within the schema, if anything."""
        start, *steps = unquote(ref).split("/")
        found: Any = self._root if start == "#" else None
        try:
            for step in (step.replace("~1", "/").replace("~0", "~") for step in steps):
                found = found[int(step) if isinstance(found, list) else step]
        except (LookupError, TypeError, ValueError):
            return None
        return found

    def _fitted(self, node: JsonObject) -> JsonObject:
        if not self._limits.typed:
            return self._trimmed(node)
        said = {keyword: node[keyword] for keyword in _ANNOTATIONS if keyword in node}
        first, *others = self._options({k: v for k, v in node.items() if k not in said})
        if not others:
            return self._trimmed(_both(said, first))
        if self._limits.bare_unions:
            first, said = _both(said, first), {}
        return {"anyOf": [self._trimmed(option) for option in (first, *others)], **self._trimmed(said)}

    def _options(self, node: JsonObject) -> list[JsonObject]:
        """The schemas, of one type each, that a value can fit."""
        self._spend()
        shared = {keyword: value for keyword, value in node.items() if keyword != "anyOf"}
        if "anyOf" in node:
            return _distinct(each for part in node["anyOf"] for each in self._options(_both(part, shared)))
        if not (types := _types(node)):
            anything = [*_ANY_ITEM, {"type": "array", "items": {"anyOf": _ANY_ITEM}}]
            return [_of_type(node, option["type"]) | option for option in anything]
        options = [_of_type(node, name) for name in types]
        return [option for option in options if option.get("enum") != []] or options

    def _trimmed(self, node: JsonObject) -> JsonObject:
        """Fit a schema's parts, and move the keywords that the provider refuses to its description."""
        self._spend()
        node = self._without_odd_names(node)
        if "array" in _listed(node.get("type")) or node.get("type") == "array":
            node = {**node, "items": node.get("items", {})}
        kept = {keyword: value for keyword, value in node.items() if self._takes(keyword, value)}
        for keyword in ("items", "additionalProperties"):
            if isinstance(kept.get(keyword), dict):
                kept[keyword] = self._fitted(kept[keyword])
        if "properties" in kept:
            kept["properties"] = {name: self._fitted(part) for name, part in kept["properties"].items()}
        if "anyOf" in kept:
            kept["anyOf"] = [self._fitted(option) for option in kept["anyOf"]]
        for keyword in [keyword for keyword in node if keyword not in kept and keyword != "title"]:
            if keyword != "additionalProperties" or node[keyword] is not False:  # Models assume this.
                kept = _told(kept, keyword, node[keyword])
        return kept

    def _without_odd_names(self, node: JsonObject) -> JsonObject:
        """Move properties whose names are refused, and required ones that are not listed, to the text."""
        node, declared = dict(node), node.get("properties", {})
        if odd := {k: v for k, v in declared.items() if not re.fullmatch(self._limits.names, k, re.DOTALL)}:
            node["properties"] = declared = {k: v for k, v in declared.items() if k not in odd}
            others = node.pop("additionalProperties", None)
            node = _told(node, "also takes these properties, named exactly so", odd)
            node = _told(node, "additionalProperties", others or None)
        if unlisted := [name for name in node.get("required", ()) if name not in declared]:
            if listed := [name for name in node.pop("required") if name in declared]:
                node["required"] = listed
            node = _told(node, "required", unlisted)
        return node

    def _takes(self, keyword: str, value: Any) -> bool:
        limits = self._limits
        if keyword not in limits.keywords:
            return False
        if keyword == "enum":
            rule = limits.choices
            fits = (not rule or (isinstance(v, str) and re.fullmatch(rule, v, re.DOTALL)) for v in value)
            return bool(value) and all(fits)
        if keyword == "pattern":
            with suppress(re.error, OverflowError, RecursionError):
                return not _UNPORTABLE_REGEX.search(value) and bool(re.compile(value))
            return False
        if keyword in _SIZES:
            return bool(0 <= value <= limits.largest_size)
        return value in _FORMATS if keyword == "format" else keyword != "multipleOf" or value > 0


def _own_keywords(schema: JsonObject) -> JsonObject:
    """The core's keywords that hold no schema, with all that the core lacks in the description."""
    schema = dict(schema)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:  # Draft 4
            schema[exclusive] = schema.pop(bound)
    if "const" in schema:
        schema["enum"] = [schema["const"]]
    node = _outline(schema) | {k: v for k, v in schema.items() if type(v) in _PLAIN_VALUES.get(k, ())}
    for keyword, value in schema.items():
        if keyword not in node and not _REWRITTEN.fullmatch(keyword):
            node = _told(node, keyword, value)
    return node if "type" in node else _told(node, "type", schema.get("type"))


def _outline(schema: JsonObject) -> JsonObject:
    """Only a schema's type, if it has a valid one."""
    stated = schema.get("type")
    names = [str(name).lower() for name in (stated if isinstance(stated, list) else [stated] * bool(stated))]
    if not names or not _BY_TYPE.keys() >= set(names):
        return {}
    names = _distinct([*names, "null"] if schema.get("nullable") is True else names)
    return {"type": names if len(names) > 1 else names[0]}


def _types(node: JsonObject) -> list[str]:
    if "type" in node:
        return _listed(node["type"]) or [node["type"]]
    if node.get("enum"):
        return _distinct(_TYPE_OF.get(type(value), "null") for value in node["enum"])
    return [name for name, sign in (("object", "properties"), ("array", "items")) if sign in node]


def _of_type(node: JsonObject, name: str) -> JsonObject:
    """A schema as it applies to values of one type."""
    option = {k: v for k, v in node.items() if k in _BY_TYPE[name] or k not in _TYPED_KEYWORDS}
    if "enum" in option:
        alike = ("integer", "number") if name in ("integer", "number") else (name,)
        option["enum"] = [value for value in option["enum"] if _TYPE_OF.get(type(value), "null") in alike]
    return {"type": name} if option.get("enum") == [None] else option | {"type": name}


def _one_object(root: JsonObject) -> JsonObject:
    """The arguments as one object, since no provider takes a union there."""
    root = root | {"type": "object"}
    forms = [_one_object(form) for form in root.pop("anyOf", ()) if "object" in (_types(form) or ["object"])]
    root = _told(_of_type({k: v for k, v in root.items() if k != "enum"}, "object"), "enum", root.get("enum"))
    if not forms:
        return root
    kinds: dict[str, list[JsonObject]] = {}
    for form in forms:
        for name, part in form.get("properties", {}).items():
            kinds[name] = _distinct([*kinds.get(name, ()), part])
    own = root.get("properties", {})
    merged = {
        "properties": {name: _either(parts) for name, parts in kinds.items() if name not in own},
        "required": [
            n for n in forms[0].get("required", ()) if all(n in f.get("required", ()) for f in forms)
        ],
    }
    for form in forms:  # What `merged` says in full is not said again.
        del form["type"]
        for name in form.get("properties", ()):
            if len(kinds[name]) == 1 and name not in own:
                form["properties"] = form["properties"] | {name: {}}
    return _told(_both(root, {k: v for k, v in merged.items() if v}), "must fit one of these forms", forms)


def _both(first: JsonObject, second: JsonObject) -> JsonObject:
    """A schema that accepts at least what both do. Where they conflict, the second goes to the text."""
    node = first | {keyword: value for keyword, value in second.items() if keyword not in first}
    for keyword in sorted(first.keys() & second.keys(), key=lambda name: (name != "description", name)):
        ours, theirs = first[keyword], second[keyword]
        if _json(ours) == _json(theirs) or keyword in ("title", "default", "examples"):
            continue
        if keyword == "description":
            node[keyword] = f"{ours}\n{theirs}"
        elif keyword == "properties":
            node[keyword] = {name: _both(ours.get(name, {}), theirs.get(name, {})) for name in ours | theirs}
        elif keyword == "required":
            node[keyword] = _distinct([*ours, *theirs])
        elif keyword == "items":
            node[keyword] = _both(ours, theirs)
        else:
            node = _told(node, f"also {keyword}", theirs)
    return node


def _either(options: list[JsonObject]) -> JsonObject:
    return {} if {} in options else options[0] if len(options) == 1 else {"anyOf": options}


def _told(node: JsonObject, keyword: str, value: Json) -> JsonObject:
    """The schema with a rule added to its description, such as `(exclusive minimum: 0)`."""
    if value is None:
        return node
    words = re.sub(r"(?<=[a-z])[A-Z]", lambda capital: f" {capital[0].lower()}", keyword)
    note = f"({words}: {value if keyword in ('pattern', 'format') else _json(value)})"
    return node | {"description": f"{node.get('description', '')} {note}".lstrip()}


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({_json(value): value for value in values}.values())


def _listed(value: Json) -> list[Any]:
    return value if isinstance(value, list) else []


def _json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
