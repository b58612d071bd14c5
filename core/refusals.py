"""Find the earlier content for which a provider refuses a request, so that the conversation can go on.

Providers seldom say which part they refuse. So the request is tried again without each group of suspects
in turn, the likeliest first. The task itself is never left out: if that is refused, the run fails.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Literal

from perdure.core.base import digest
from perdure.core.context_window import weight
from perdure.core.messages import Message

Part = Literal["files", "whole", "reasoning"]
Cause = Literal["bad_request", "content_filter", "context_overflow", "filtered_reply"]

_WHY = "left out, because the model's provider refused the request with it"


def key_of(message: Message, part: Part) -> str:
    """Names a part of a message by its content, which is the same in every copy of a transcript."""
    files = (f"{file.url}{len(file.data)}{file.data[:64]}{file.data[-64:]}" for file in message.attachments)
    calls = (call.id for call in message.calls)
    return digest(part, message.role, message.call_id, message.content, *files, *calls, length=10)


def remembered(messages: Iterable[Message], model: str) -> set[str]:
    """The keys of what earlier turns had to leave out for this model."""
    return {key for message in messages if message.left_out for key in message.left_out.get(model, ())}


def without(messages: Sequence[Message], task: range, keys: Collection[str]) -> list[Message]:
    """The messages with a note in place of each part that `keys` names."""
    if not keys:
        return list(messages)
    return [m if index in task else _without(m, keys) for index, m in enumerate(messages)]


def suspects(
    messages: Sequence[Message], task: range, cause: Cause, *, is_last_model: bool
) -> list[set[str]]:
    """The keys to leave out at each further try. A stage that does not apply is empty.

    While there is a fallback model, which may take it, only content that has failed before is left out.
    """
    answered = max((i for i, message in enumerate(messages) if _is_answer(message)), default=-1)
    others = [i for i, message in enumerate(messages) if i not in task and message.role != "system"]
    earlier = [i for i in others if i < task.start]
    unanswered = [i for i in earlier if i > answered]
    # A team's transcript does not hold its members' replies, which remember what was left out.
    ever_unanswered = [i for i in earlier if i > answered or _went_unanswered(messages, i)]
    last_resort = others if is_last_model else []

    def keys(indexes: Iterable[int], part: Part) -> set[str]:
        applies = {
            "files": cause in ("bad_request", "content_filter"),
            "whole": cause != "context_overflow" or is_mostly_unanswered,
            "reasoning": cause == "bad_request",
        }
        return {key_of(messages[i], part) for i in indexes if applies[part] and _has(messages[i], part)}

    too_long = sum(weight(messages[i]) for i in ever_unanswered if messages[i].role == "user")
    is_mostly_unanswered = 2 * too_long > sum(map(weight, messages))
    by_any_model = {key for message in messages for each in message.left_out.values() for key in each}
    reasoning, all_files = keys(earlier, "reasoning"), keys(last_resort, "files")
    return [
        by_any_model if cause != "context_overflow" else set(),
        keys(unanswered, "files"),
        keys(unanswered, "whole"),
        keys(ever_unanswered, "files"),
        keys(ever_unanswered, "whole"),
        reasoning,
        # At a limit on images, leaving out the newest would succeed too, and blind the model from then on.
        keys((i for i in last_resort if i < answered), "files"),
        keys((i for i in last_resort if i > answered), "files"),
        all_files,
        all_files | reasoning | keys(ever_unanswered, "whole"),
    ]


def described(messages: Sequence[Message], keys: Collection[str]) -> str:
    """What `keys` leaves out, for a person. Empty if it is only the model's own reasoning."""
    labels: list[str] = []
    for message in messages:
        if message.role != "assistant" and key_of(message, "whole") in keys:
            labels.append(
                f"a result of {message.name[:64]}" if message.role == "tool" else "an earlier message"
            )
        elif message.attachments and key_of(message, "files") in keys:
            labels += (file.label for file in message.attachments)
    return ", ".join(list(dict.fromkeys(labels))[:5])


def _is_answer(message: Message) -> bool:
    return message.role == "assistant" and not message.is_filtered and bool(message.content or message.calls)


def _went_unanswered(messages: Sequence[Message], index: int) -> bool:
    """Whether it is a user's message that only another followed, or part of a filtered exchange."""
    message, following = messages[index], messages[index + 1 : index + 2]
    return message.is_filtered or (
        message.is_from_user and any(each.is_from_user or each.is_filtered for each in following)
    )


def _has(message: Message, part: Part) -> bool:
    if part == "reasoning":
        return bool(message.native) or any(call.native for call in message.calls)
    return bool(message.attachments) or (part == "whole" and bool(message.content) and not message.is_notice)


def _without(message: Message, keys: Collection[str]) -> Message:
    if key_of(message, "whole") in keys:
        what = "The call was made, but its result" if message.role == "tool" else "A message"
        note = f"[{what} was {_WHY}.]"
        return message.replace(content=note, attachments=(), native={}, is_json=False, is_notice=True)
    if message.attachments and key_of(message, "files") in keys:
        notes = (f"[{file.label} was {_WHY}. You cannot see it.]" for file in message.attachments)
        return message.replace(
            content="\n".join((message.content, *notes)).lstrip(), attachments=(), is_json=False
        )
    if _has(message, "reasoning") and key_of(message, "reasoning") in keys:
        return message.replace(native={}, calls=tuple(call.replace(native={}) for call in message.calls))
    return message
