"""Find the earlier content for which a provider refuses a request, so that the conversation can go on.

Providers seldom say which part they refuse. So the request is tried again without each group of suspects
in turn, the likeliest first. The task itself is never left out: if that is refused, the run fails.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal

from perdure.core.base import digest
from perdure.core.context_window import weight
from perdure.core.messages import Message

Part = Literal["files", "whole", "reasoning"]
Cause = Literal["bad_request", "content_filter", "context_overflow", "filtered_reply"]

_SINGLES = 4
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
) -> Iterator[set[str]]:
    """The keys to leave out at each further try: single messages first, then their whole group.

    While there is a fallback model, which may take it, only content that has failed before is left out.
    """
    answered = max((i for i, message in enumerate(messages) if _is_answer(message)), default=-1)
    others = [i for i, message in enumerate(messages) if i not in task and message.role != "system"]
    earlier = [i for i in others if i < task.start]
    unanswered = [i for i in earlier if i > answered and not messages[i].is_notice]
    # A run that failed between two others, in a team whose members had it left out.
    ever_unanswered = [i for i in earlier if i in unanswered or _went_unanswered(messages, i)]
    last_resort = others if is_last_model else []

    def keys(indexes: Iterable[int], part: Part) -> set[str]:
        return {key_of(messages[i], part) for i in indexes if _has(messages[i], part)}

    def narrowly(indexes: Iterable[int], part: Part) -> Iterator[set[str]]:
        found = [i for i in indexes if _has(messages[i], part)]
        yield from (keys([i], part) for i in reversed(found[-_SINGLES:]))
        yield keys(found, part)

    if cause == "context_overflow":
        asked = [i for i in ever_unanswered if messages[i].role == "user"]
        if 2 * sum(weight(messages[i]) for i in asked) > sum(map(weight, messages)):
            yield keys([max(asked, key=lambda i: weight(messages[i]))], "whole")
            yield keys(asked, "whole")
        return
    yield {key for message in messages for each in message.left_out.values() for key in each}
    if cause == "filtered_reply":  # Each of these tries is paid for.
        yield from (keys(group, "whole") for group in (unanswered, ever_unanswered))
        return
    for group in (unanswered, ever_unanswered):
        yield from narrowly(group, "files")
        yield from narrowly(group, "whole")
    yield (reasoning := keys(earlier if cause == "bad_request" else (), "reasoning"))
    # At a limit on images, leaving out the newest would succeed too, and blind the model from then on.
    yield from (
        keys([i], "files")
        for i in [i for i in last_resort if i < answered and _has(messages[i], "files")][:_SINGLES]
    )
    yield keys((i for i in last_resort if i < answered), "files")
    yield from narrowly((i for i in last_resort if i > answered), "files")
    yield keys(last_resort, "files")
    yield keys(last_resort, "files") | reasoning | keys(ever_unanswered, "whole")
    # When two runs in a row are filtered, the cause may be what a model wrote, or what once passed.
    if cause == "content_filter" and unanswered and is_last_model:
        passed = [i for i in earlier if i <= answered]
        yield from (keys([i], "whole") for i in reversed(passed[-_SINGLES:]))
        yield keys(earlier[max(0, len(passed) - 1) :], "whole")
        yield from (keys(part, "whole") for part in (earlier[:1], earlier[len(earlier) // 2 :], earlier))


def described(messages: Sequence[Message], keys: Collection[str]) -> str:
    """What `keys` leaves out, for a person. Empty if it is only the model's own reasoning."""
    labels: list[str] = []
    for message in messages:
        if key_of(message, "whole") in keys and not message.is_filtered:
            said = (
                "a result of " + message.name[:64]
                if message.role == "tool"
                else f"an earlier {message.role} message"
            )
            labels.append(said)
        elif message.attachments and key_of(message, "files") in keys:
            labels += (file.label for file in message.attachments if not file.is_text)
    return ", ".join(
        label + f" ({count} times)" * (count > 1) for label, count in Counter(labels).most_common(5)
    )


def _is_answer(message: Message) -> bool:
    is_a_models = message.role == "assistant" or bool(message.agent and not message.is_notice)
    return is_a_models and not message.is_filtered and bool(message.content or message.calls)


def _went_unanswered(messages: Sequence[Message], index: int) -> bool:
    """Whether it is a user's message that only another followed, or part of a filtered exchange."""
    message = messages[index]
    following = [each for each in messages[index + 1 : index + 50] if not each.is_notice][:1]
    return message.is_filtered or (
        message.is_from_user and any(each.is_from_user or each.is_filtered for each in following)
    )


def _has(message: Message, part: Part) -> bool:
    if part == "reasoning":
        return bool(message.native) or any(call.native for call in message.calls)
    if part == "files":
        return not all(file.is_text for file in message.attachments)
    return bool(message.content or message.attachments or message.calls)


def _without(message: Message, keys: Collection[str]) -> Message:
    if key_of(message, "whole") in keys:
        what = "The call was made, but its result" if message.role == "tool" else "A message"
        note = f"[{what} was {_WHY}.]"
        calls = tuple(call.replace(args={}, native={}) for call in message.calls)
        return message.replace(
            content=note, attachments=(), calls=calls, native={}, is_json=False, is_notice=True
        )
    if message.attachments and key_of(message, "files") in keys:
        kept = tuple(file for file in message.attachments if file.is_text)
        notes = (f"[{f.label} was {_WHY}. You cannot see it.]" for f in message.attachments if f not in kept)
        return message.replace(
            content="\n".join((message.content, *notes)).lstrip(), attachments=kept, is_json=False
        )
    if _has(message, "reasoning") and key_of(message, "reasoning") in keys:
        return message.replace(native={}, calls=tuple(call.replace(native={}) for call in message.calls))
    return message
