"""Keep reasoning out of the answer where a server leaves it in the text, as in `<think>…</think>`.

Blocks that open a reply are held back as they stream. But a chat template may write the opening tag into
the prompt, and then nothing marks the reasoning until it ends. That text streams as an answer would, and
is cut from the finished reply.
"""

import re
from collections.abc import Callable
from itertools import islice

_NAMES = ("think", "thinking", "reasoning", "thought", "seed:think", "mm:think")
_CLOSING = {f"<{name}>": f"</{name}>" for name in _NAMES} | {
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
_OPENING = {closing: opening for opening, closing in _CLOSING.items()}
_OPENS = re.compile("|".join(map(re.escape, _CLOSING)))
_CLOSES = re.compile("|".join(map(re.escape, _OPENING)))
_BEGINNINGS = {tag[:length] for tag in _CLOSING for length in range(len(tag))}
_SPACE = re.compile(r"\s*")
_SENTENCE_GOES_ON = re.compile(r" [a-z]|[.,;:)](\s|$)")
_NAMES_BOTH_TAGS = re.compile(
    rf"\s*({_OPENS.pattern})(\.\.\.|…|/| .{{0,200}} )({_CLOSES.pattern})({_SENTENCE_GOES_ON.pattern})"
)
_LEADS_TO_A_NAME = re.compile(r"(:\s*|[^.!?\s] +|\n {4,}|['(\u201c\u2018])\Z")
"""What comes before a tag that is talked about: a colon, half a sentence, an indent or an opening quote."""
_MOST_MENTIONS = 20


class ThinkingFilter:
    """Passes on a reply's text piece by piece, less the thinking blocks at its very start."""

    def __init__(self, is_asked_for: Callable[[str], bool] = lambda tag: False) -> None:
        """A block whose opening tag `is_asked_for` is part of the answer. `<think>` never is."""
        self._is_asked_for = is_asked_for
        self._pieces: list[str] = []
        self._held: list[str] = []
        """All that has come since the last block ended."""
        self._tail = ""
        """The end of that, where a tag may have begun."""
        self._closing = ""
        """The tag that ends the open block, if there is one."""
        self._has_thought = False
        self._is_answering = False

    def answer_in(self, piece: str) -> str:
        """The text to pass on for this piece. Text that may belong to a thinking block is held back."""
        self._pieces.append(piece)
        if self._is_answering:
            return piece
        self._held.append(piece)
        text, at, ended = self._tail + piece, 0, 0
        while True:
            if self._closing:
                if (found := text.find(self._closing, at)) < 0:
                    break
                at = ended = found + len(self._closing)
                self._closing, self._has_thought = "", True
            elif (opening := _OPENS.match(text, at := _after_space(text, at))) and (
                opening[0] == "<think>" or not self._is_asked_for(opening[0])
            ):
                at, self._closing = opening.end(), _CLOSING[opening[0]]
            else:
                break
        if ended:
            self._held = [text[ended:]]
        self._tail = text[max(at, len(text) - len(self._closing)) :] if self._closing else text[at:]
        return "" if self._closing or self._tail in _BEGINNINGS else self.unclosed()

    def unclosed(self) -> str:
        """Release the held text as answer text, because a block never opened or never closed."""
        held, self._held, self._is_answering = "".join(self._held), [], True
        return held.lstrip() if self._has_thought else held

    def corrected(self, *, has_calls: bool) -> str | None:
        """The answer of the finished reply, if it is not what was passed on."""
        text = "".join(self._pieces)
        if self._has_thought:
            return text if _NAMES_BOTH_TAGS.match(text) else None
        answer = _after_lone_closing_tag(text)
        return answer if answer or has_calls else None


def _after_lone_closing_tag(text: str) -> str | None:
    """What follows reasoning that has a closing tag and no opening one, or None if there is none."""
    for tag in islice(_CLOSES.finditer(text), _MOST_MENTIONS):
        before = text[: tag.start()]
        line = before.rpartition("\n")[2].replace('\\"', "")
        is_quoted = before.count("```") % 2 or line.count("`") % 2 or line.count('"') % 2
        is_named = _LEADS_TO_A_NAME.search(before[-100:]) or _SENTENCE_GOES_ON.match(text, tag.end())
        if not (is_quoted or is_named or _OPENING[tag[0]] in before):
            return text[tag.end() :].lstrip()
    return None


def _after_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    return space.end() if space else start
