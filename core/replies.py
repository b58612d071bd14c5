"""Find the JSON in a model's reply, and mask quotations of a refused answer."""

import json
import re

from perdure.core.base import Json
from perdure.core.json_values import storable

_FENCE = re.compile(r"```[A-Za-z]*+(.*?)```", re.DOTALL)
_OPENING = re.compile(r"[{\[]")
_UNSPACED = "\u0e00-\u0eff\u3040-\u9fff"
"""Scripts that put no space between words, so each character counts as one."""
_WORD = re.compile(f"[{_UNSPACED}]|[^\\W{_UNSPACED}]+")
_MASKS = re.compile(r"\[…\](\W{0,3}\[…\])+")


_DECODER = json.JSONDecoder()


def without_quotes(remark: str, text: str, public: str = "") -> str:
    """Mask the words of `text` in `remark`, so that a message about refused text does not leak it.

    Words that also occur in `public` are kept, and so are short filler words.
    """
    private = set(_WORD.findall(text.casefold())) - set(_WORD.findall(public.casefold()))

    def masked(found: re.Match[str]) -> str:
        word = found[0]
        is_filler = len(word) < 4 and word.isascii() and word.isalpha() and word[1:] == word[1:].lower()
        return "[…]" if word.casefold() in private and not is_filler else word

    return _MASKS.sub("[…]", _WORD.sub(masked, remark))


def json_in(text: str) -> Json:
    """Return the one JSON value in a reply, allowing a code fence or prose around it.

    Raises ValueError if there is none, or if there are several and so no telling which was meant.
    """
    try:
        return storable(_only_value(text.strip()))
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _only_value(text: str) -> Json:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        problem = f"the reply is not valid JSON ({error})"
    fenced = _FENCE.findall(text)
    if len(fenced) == 1:
        return _DECODER.decode(fenced[0])
    opening = _OPENING.search(text)
    if not opening:
        raise ValueError(problem)
    # Only the first bracket is tried: a later one could be a fragment inside broken JSON.
    value, end = _DECODER.raw_decode(text, opening.start())
    if _OPENING.search(text, end):
        raise ValueError("the reply holds more than one JSON value")
    return value
