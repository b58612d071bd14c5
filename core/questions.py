"""What a tool asks a person in the middle of a call, and what the call gets back."""

from typing import Literal

from perdure.core.base import Frozen, JsonObject
from perdure.core.messages import BlobRef

MAX_ROUNDS = 10
"""How often one call may come back with questions."""


class Question(Frozen):
    """One request for input."""

    prompt: str
    form: JsonObject = {}
    """The flat JSON Schema of the answer. With no properties, the person only agrees or declines."""


class LiveQuestion(Question):
    """A question of a call that keeps running on its worker until it has the answer."""

    call_id: str


class Answer(Frozen):
    """What became of a question. `cancel` means that nobody decided it."""

    action: Literal["accept", "decline", "cancel"]
    content: JsonObject = {}


class SavedState(Frozen):
    """What a call needs in order to go on, which may be a secret.

    The payload store has it encrypted, and history has only the key, so neither reveals it alone.
    """

    blob: BlobRef
    key: str


class Continuation(Frozen):
    """The answers to a call's latest questions, in their order, and the state that it left."""

    answers: tuple[Answer, ...]
    state: SavedState
