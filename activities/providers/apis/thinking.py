"""Keep reasoning out of the answer where a server leaves it in the text, as `<think>…</think>`."""

_OPEN, _CLOSE = "<think>", "</think>"


class ThinkingFilter:
    """Passes on a reply's text piece by piece, less a thinking block at its very start."""

    def __init__(self) -> None:
        self._held: list[str] = []
        self._tail = ""
        self._state = "start"

    def answer_in(self, piece: str) -> str:
        """The text to pass on for this piece. Text that may belong to a thinking block is held back."""
        if self._state == "answer":
            return piece
        self._held.append(piece)
        if self._state == "start":
            self._tail = (self._tail + piece).lstrip()
            if self._tail.startswith(_OPEN):
                self._state, self._tail, piece = "thinking", "", self._tail
            elif _OPEN.startswith(self._tail):
                return ""
            else:
                return self.unclosed()
        if self._state == "thinking":
            before, closed, piece = (self._tail + piece).partition(_CLOSE)
            self._tail = before[-len(_CLOSE) :]
            if not closed:
                return ""
        self._held.clear()
        piece = piece.lstrip()
        self._state = "answer" if piece else "gap"
        return piece

    def unclosed(self) -> str:
        """Release the held text as answer text, because the block never opened or never closed."""
        held, self._held, self._state = "".join(self._held), [], "answer"
        return held
