"""Let a function ask a person in the middle of a call.

A function that can stop returns `InputRequired`. Its run asks, with no worker held, and calls it again with
the answers. One that cannot stop awaits `Dialogue.ask`, and stays on its worker.
"""

import asyncio
import base64
import secrets
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from temporalio import activity
from temporalio.client import WorkflowUpdateRPCTimeoutOrCancelledError
from temporalio.service import RPCError

from perdure.activities import backoff
from perdure.activities.attempts import current_attempt
from perdure.activities.redaction import scrub
from perdure.activities.rpc_errors import is_not_found
from perdure.activities.storage.blobs import Blobs
from perdure.core import names
from perdure.core.activity_io import Call, CallResult
from perdure.core.json_values import map_leaves, mended
from perdure.core.questions import Answer, LiveQuestion, Question, SavedState

if TYPE_CHECKING:
    from cryptography.fernet import Fernet


@dataclass(frozen=True, repr=False)
class InputRequired:
    """What a function returns to be called again with the answers, and with this `state`."""

    questions: tuple[Question, ...]
    state: bytes


@dataclass(frozen=True, repr=False)
class Dialogue:
    """The running call's side of its questions."""

    call: Call
    state: bytes
    """What the function left when it last returned `InputRequired`."""
    blobs: Blobs
    scope: str

    @classmethod
    async def of(cls, call: Call, blobs: Blobs, scope: str) -> Self:
        saved = call.continuation.state if call.continuation else None
        state = _cipher(saved.key).decrypt(await blobs.get(saved.blob)) if saved else b""
        return cls(call, state, blobs, scope)

    @property
    def answers(self) -> tuple[Answer, ...]:
        return self.call.continuation.answers if self.call.continuation else ()

    async def suspend(self, needed: InputRequired) -> CallResult:
        """Store the call's state under a key that is used for nothing else, and hand its questions back."""
        key = base64.urlsafe_b64encode(secrets.token_bytes(32)).decode()
        sealed = _cipher(key).encrypt(needed.state)
        blob = await current_attempt.get().until_stored(
            f"{self.call.tool_name!r} has a question, which",
            lambda: self.blobs.put(self.scope, sealed),
        )
        questions = tuple(map(_recordable, needed.questions))
        return CallResult(status="needs_input", questions=questions, saved=SavedState(blob=blob, key=key))

    async def ask(self, question: Question) -> Answer:
        """Put a question to the call's run and wait for the answer, through any outage of Temporal."""
        info, asked = activity.info(), LiveQuestion(**dict(_recordable(question)), call_id=self.call.call_id)
        run = activity.client().get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)
        update_id, pauses = secrets.token_hex(8), backoff.delays(0.25, 10)
        while True:
            try:
                answer: Answer = await run.execute_update(
                    names.ASK_UPDATE, asked, id=update_id, result_type=Answer
                )
                return answer
            except (RPCError, WorkflowUpdateRPCTimeoutOrCancelledError) as error:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise asyncio.CancelledError from None  # The SDK reports it as an error of its own.
                if isinstance(error, RPCError) and is_not_found(error):
                    return Answer(action="cancel")
            await asyncio.sleep(next(pauses))


current_dialogue: ContextVar[Dialogue | None] = ContextVar("perdure_dialogue", default=None)


def _recordable(question: Question) -> Question:
    """The question with secrets masked."""
    fields = mended({"prompt": question.prompt, "form": question.form})
    return Question(**map_leaves(fields, lambda leaf: scrub(leaf) if isinstance(leaf, str) else leaf))


def _cipher(key: str) -> "Fernet":
    from cryptography.fernet import Fernet  # It comes with the `mcp` extra, whose tools alone save state.

    return Fernet(key)
