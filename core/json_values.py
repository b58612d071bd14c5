"""Make JSON values fit for history, which holds only strict JSON in UTF-8."""

import math
from collections.abc import Callable

from perdure.core.base import Json, encodable
from perdure.core.limits import MAX_JSON_DEPTH


def too_deep(value: Json, room: int = MAX_JSON_DEPTH) -> bool:
    """Whether lists and objects are nested more than `room` levels deep."""
    if not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return room == 0 or any(too_deep(item, room - 1) for item in items)


def map_leaves(value: Json, change: Callable[[Json], Json]) -> Json:
    """A copy with `change` applied to every key, string, number, boolean and null."""
    if isinstance(value, dict):
        return {change(key): map_leaves(item, change) for key, item in value.items()}
    return [map_leaves(item, change) for item in value] if isinstance(value, list) else change(value)


def storable(value: Json) -> Json:
    """A copy with lone surrogates replaced. Raises `ValueError` for NaN, infinity and deep nesting."""
    if too_deep(value):
        raise ValueError(f"it is nested more than {MAX_JSON_DEPTH} levels deep")
    return map_leaves(value, _strict)


def mended(value: Json) -> Json:
    """Like `storable`, but NaN and infinity become null and the depth is not checked."""
    return map_leaves(value, lambda leaf: _strict(leaf) if _is_finite(leaf) else None)


def _is_finite(leaf: Json) -> bool:
    return not isinstance(leaf, float) or math.isfinite(leaf)


def _strict(leaf: Json) -> Json:
    if not _is_finite(leaf):
        raise ValueError("a number is NaN, infinite or too large")
    return encodable(leaf) if isinstance(leaf, str) else leaf
