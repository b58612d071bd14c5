"""Find the one JSON value in a model's reply, which may have a code fence or prose around it."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from perdure.core.base import Json
from perdure.core.json_values import storable
from perdure.core.long_integers import jsonable, read_integer
from perdure.core.written_values import unique_keys

_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=unique_keys, parse_int=read_integer)
"""It takes a line break inside a string, which can mean only one thing."""
_FENCE = r"(?P<fence>`{3,}+|~{3,}+)[ \t]*+(?P<language>[A-Za-z][\w+-]*+)?\s*+"
_START = re.compile(_FENCE + r"|[{\[]")
_FENCE_LINE = re.compile(r"^[ \t]*+" + _FENCE, re.MULTILINE)
_FENCE_END = re.compile(r"\s*+(```+|~~~+|\Z)")
_ASIDE = re.compile(r'\[[^\W\d][^\[\]{}\n"]{0,500}+\]|[\[{][^\[\]{}\n,"]{0,500}+[\]}]')
"""Brackets as prose uses them: `[see below]`, `[10:30]`, `{name}`."""
_CITATION = re.compile(r"\[[\d, ]*\]|\{\}")
_MARK = re.compile(r"\[(\d{1,3}| )\]")
"""A footnote or a checkbox, unless it is set apart from the prose."""
_MAX_BLOCKS = 1_000


class _Found(NamedTuple):
    rank: int
    """Of several values, only those of the highest rank are taken for the answer."""
    value: Json = None
    problem: str = ""
    """Why it is not valid, if it was meant as JSON."""


def json_in(text: str) -> Json:
    """Return the JSON value in a reply. A fenced one comes before one in prose, and that before `[1]`.

    Raises ValueError if there is none, if it is broken, or if there is no telling which was meant.
    """
    text = text.removeprefix("\ufeff").strip()
    try:
        try:
            return storable(_DECODER.decode(text))
        except json.JSONDecodeError as error:
            found = [_Found(-1, problem=f"the reply is not valid JSON ({error})"), *_values(text)]
        rank = max(each.rank for each in found)
        best = [each for each in found if each.rank == rank]
        if problem := next((each.problem for each in best if each.problem), ""):
            raise ValueError(problem)
        if len({json.dumps(jsonable(each.value), sort_keys=True) for each in best}) > 1:
            raise ValueError("the reply holds more than one JSON value")
        return storable(best[0].value)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _values(text: str) -> Iterator[_Found]:
    """Each outermost value, and each broken one. What is inside a string or other code is passed over."""
    at, starts = 0, _START
    for _ in range(_MAX_BLOCKS):
        if not (start := starts.search(text, at)):
            return
        if start["fence"]:
            found, at = _fenced(text, start)
            yield from found
            continue
        try:
            value, at = _DECODER.raw_decode(text, start.start())
            if not _MARK.fullmatch(text, start.start(), at) or _is_set_apart(text, start.start(), at):
                yield _Found(0 if _CITATION.fullmatch(text, start.start(), at) else 1, value)
        except json.JSONDecodeError as error:
            if aside := _ASIDE.match(text, start.start()):
                at = aside.end()
            else:  # Any later bracket could be a fragment of it.
                yield _Found(1, problem=f"the reply's JSON is not valid ({error})")
                at, starts = start.end(), _FENCE_LINE
    raise ValueError("the reply holds more than one JSON value")


def _is_set_apart(text: str, start: int, end: int) -> bool:
    return text[:start].rstrip(" `*").endswith((":", "\n")) and not text[end:].partition("\n")[0].strip(
        " .`*"
    )


def _fenced(text: str, start: re.Match[str]) -> tuple[list[_Found], int]:
    """The value in a code block, if it holds one, and where the block ends."""
    language = (start["language"] or "").lower()
    is_json = language.startswith("json") or (not language and text.startswith(("{", "["), start.end()))
    rank = 2 if is_json or not language else 1
    try:
        value, at = _DECODER.raw_decode(text, start.end())
        if end := _FENCE_END.match(text, at):
            return [_Found(rank, value)], end.end()
        problem = "more follows it in its code block"
    except json.JSONDecodeError as error:
        problem, at = str(error), error.pos
    closing = text.find(start["fence"], at)
    after = len(text) if closing < 0 else closing + len(start["fence"])
    return [_Found(rank, problem=f"the reply's JSON is not valid ({problem})")] * is_json, after


def recorded_json_in(text: str) -> Json:
    """Read a reply in workflow code, where a change to these rules would break the replay of histories.

    The activity has already reduced the reply to what `json_in` finds, so mend that one instead.
    """
    text, decoder = text.strip(), json.JSONDecoder()
    try:
        try:
            return storable(decoder.decode(text))
        except json.JSONDecodeError as error:
            problem = f"the reply is not valid JSON ({error})"
        if len(fenced := re.findall(r"```[A-Za-z]*+(.*?)```", text, re.DOTALL)) == 1:
            return storable(decoder.decode(fenced[0]))
        if not (opening := re.search(r"[{\[]", text)):
            raise ValueError(problem)
        value, end = decoder.raw_decode(text, opening.start())
        if re.search(r"[{\[]", text[end:]):
            raise ValueError("the reply holds more than one JSON value")
        return storable(value)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
