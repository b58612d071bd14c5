"""Mask quotations of a refused answer."""

import re

_UNSPACED = "\u0e00-\u0eff\u3040-\u9fff"
"""Scripts that put no space between words, so each character counts as one."""
_WORD = re.compile(f"[{_UNSPACED}]|[^\\W{_UNSPACED}]+")
_MASKS = re.compile(r"\[…\](\W{0,3}\[…\])+")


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
