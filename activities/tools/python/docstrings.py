"""Split what an author wrote about a function into its description and its notes on parameters.

Only the entries of parameters are cut out, so text in any other section or style reaches the model as it
was written. A docstring parser would drop what it does not recognise.
"""

import inspect
import re
import typing
from collections.abc import Iterator
from typing import Any

from pydantic.fields import FieldInfo

_Entries = list[tuple[str, str]]
"""The names and the text of each entry."""

_HEADING = re.compile(r"((keyword|other|optional|required) )?(arg(ument)?s?|param(eter)?s?) ?:?", re.I)
_UNDERLINE = re.compile(r"-{3,}|={3,}")
_NAMES = r"(?:[-*] +)?(?P<names>[\\*`]*[^\W\d][\w.\[\]'\"*`]*(?:, *[\\*`]*\w+`*)*)"
_GOOGLE = re.compile(_NAMES + r" *(?:\(.*?\))? *(?::|--? )(?P<text>.*)")
_NUMPY = re.compile(_NAMES + r" *(?::(?P<type>.*))?")
_SPHINX = re.compile(
    r"[:@](?:(?P<is_type>type|kwtype)|param(?:eter)?|arg(?:ument)?|key(?:word)?|kwarg) +"
    r"(?:[^:]* )?(?P<names>[\\*\w.]+) *:(?P<text>.*)"
)


def split(docstring: str, known: tuple[str, ...]) -> tuple[str, dict[str, str]]:
    """A docstring without its parameters, and their notes by name. `known` are the function's own."""
    lines = docstring.splitlines()
    kept: list[str] = []
    notes: dict[str, str] = {}
    at = 0
    while at < len(lines):
        entries, remarks, end = _entries_at(lines, at, known)
        kept += remarks
        for names, text in entries:
            for path in re.sub(r"[\\*` ]", "", names).split(","):
                name = re.split(r"[.\[]", path)[0]  # `filters.city` describes a part of `filters`.
                note = text if name == path else f"{path}: {text}"
                notes[name] = "\n".join(filter(None, (notes.get(name), note)))
        if end == at:
            kept.append(lines[at])
        elif kept and not kept[-1].strip() and not "".join(lines[end : end + 1]).strip():
            kept.pop()
        at = max(end, at + 1)
    return "\n".join(kept).strip(), notes


def _entries_at(lines: list[str], at: int, known: tuple[str, ...]) -> tuple[_Entries, list[str], int]:
    """The parameters that are listed from a line on, any other lines among them, and the line after."""
    line, margin = lines[at].strip(), _indent(lines[at])
    if field := _SPHINX.fullmatch(line):
        text, end = _block(lines, at, field["text"])
        return [] if field["is_type"] else [(field["names"], text)], [], end
    if not _HEADING.fullmatch(line):
        return [], [], at
    is_numpy = _is_underlined(lines, at)
    entries: _Entries = []
    remarks: list[str] = []
    end = at + 1 + is_numpy
    while (start := _next_text(lines, end)) < len(lines) and not _is_underlined(lines, start):
        line, depth = lines[start].strip(), _indent(lines[start])
        entry = (_NUMPY.fullmatch(line) if is_numpy else None) or _GOOGLE.fullmatch(line)
        text, after = _block(lines, start, entry.groupdict().get("text", "") if entry else "")
        # A name that is no parameter is an entry only if it cannot be a heading or a remark.
        name = entry["names"].strip("\\*`") if entry else ""
        is_placed = depth > margin or (is_numpy and bool(text))
        if not entry or (name not in known and (name[:1].isupper() or not is_placed)):
            if depth <= margin:
                break
            remarks += lines[end:after]
            end = after
            continue
        # NumPy's place for a type often holds the choices, or the whole note.
        kind = (entry.groupdict().get("type") or "").strip()
        if " " in re.sub(r", *\S+| (or|of|\|) ", "", kind) or "{" in kind:
            text = f"{text} ({kind})" if text else kind
        entries.append((entry["names"], text))
        end = after
    return (entries, remarks, end) if entries else ([], [], at)


def _block(lines: list[str], at: int, first: str) -> tuple[str, int]:
    """An entry's text with the lines that are indented under it, and the line after them."""
    end = at + 1
    while (start := _next_text(lines, end)) < len(lines) and _indent(lines[start]) > _indent(lines[at]):
        end = start + 1
    return inspect.cleandoc("\n".join([first, *lines[at + 1 : end]])).strip(), end


def _next_text(lines: list[str], at: int) -> int:
    return next((index for index in range(at, len(lines)) if lines[index].strip()), len(lines))


def _is_underlined(lines: list[str], at: int) -> bool:
    return at + 1 < len(lines) and bool(_UNDERLINE.fullmatch(lines[at + 1].strip()))


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def remarks_in(annotation: Any) -> Iterator[str]:
    """The text that `Annotated` adds to a type: a string, a `Doc`, or a `Field`'s description."""
    for each in annotation.__metadata__ if typing.get_origin(annotation) is typing.Annotated else ():
        text = each.description if isinstance(each, FieldInfo) else getattr(each, "documentation", each)
        if isinstance(text, str):
            yield text


def joined(*texts: str | None) -> str:
    """The texts as paragraphs, without any that an earlier one already holds."""
    whole = ""
    for text in filter(None, texts):
        whole = whole if text in whole else f"{whole}\n\n{text}"
    return whole.strip()
