"""Notice from a reply's token count that a server, such as Ollama, cut the prompt to fit its context.

No tokenizer is at hand, but every one gives at least a token to a word. So a count is too low if it is
below the prompt's words, or if it has grown by less than the words that were added since the last turn.
"""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from cachetools import LRUCache

from perdure.activities.providers.config import ModelTarget
from perdure.core.base import digest
from perdure.core.context_window import as_text
from perdure.core.messages import Message
from perdure.core.model import ModelFailure, ModelReply, ModelRequest

_WORD = re.compile("[\u0e00-\u0eff\u3040-\u9fff]{1,3}|[0-9]{1,8}|[^\\W\\d_]{1,16}")
_MARGIN = 0.8
_MIN_MISSING_WORDS = 100
_HIDES_CACHED_TOKENS = re.compile(r"claude|sonnet|opus|haiku|gemini|gpt-[4-9]", re.IGNORECASE)
"""These refuse a long prompt themselves, and a proxy may leave their cached tokens out of its count."""

_COUNTED = "counted"
"""In a reply's `native`: its input tokens, for whichever worker takes the next turn."""

_words: LRUCache[tuple[int, int], int] = LRUCache(20_000)


async def checked(
    target: ModelTarget,
    request: ModelRequest,
    reply: ModelReply,
    send: Callable[[ModelRequest], Awaitable[ModelReply]],
) -> ModelReply:
    """The reply, unless the server read only a part of the request. That raises a `context_overflow`."""
    tokens = reply.usage.input_tokens
    is_ollama = target.name.startswith("ollama/") or ":11434" in target.address.base
    if reply.id.startswith("scripted-"):  # A test's counts are made up, unless they look otherwise.
        is_real = tokens >= 256 and tokens % 100 != 0
    else:  # Ollama drops whole messages, so little may be left.
        is_real = tokens >= (16 if is_ollama else 256)
    if not is_real or target.address.host or (not is_ollama and _HIDES_CACHED_TOKENS.search(target.model)):
        return reply
    sizes = [_words_in(request.frame.system), *(_words_in(_text_of(message)) for message in request.messages)]
    least = max(_MARGIN * sum(sizes), _after_last_turn(target, request, sizes) if is_ollama else 0)
    is_cut, usage = tokens + _MIN_MISSING_WORDS < least, reply.usage
    if is_ollama and not is_cut and _is_a_context_size(tokens):
        # That may be chance. If it is not, a longer prompt gets the same count.
        *earlier, last = request.messages
        longer = [*earlier, last.replace(content=last.content + " and so on" * 10)]
        probe = await send(replace(request, frame=request.frame.replace(max_tokens=1), messages=longer))
        is_cut, usage = probe.usage.input_tokens < tokens + 5, usage + probe.usage
    if is_cut:
        advice = (
            "set OLLAMA_CONTEXT_LENGTH, or num_ctx in its Modelfile" if is_ollama else "give it a larger one"
        )
        raise ModelFailure(
            "context_overflow",
            f"The server read {tokens} tokens of a prompt of {sum(sizes)} words or more, so it has cut the "
            f"prompt to fit its context. Shorten the prompt, or {advice}.",
            usage=usage,
        )
    if not is_ollama:
        return reply
    native = reply.message.native | {_COUNTED: {_key(target, request, len(request.messages)): tokens}}
    return reply.replace(message=reply.message.replace(native=native), usage=usage)


def _after_last_turn(target: ModelTarget, request: ModelRequest, sizes: Sequence[int]) -> float:
    """The fewest tokens that the request can have, given the count of the one that it extends."""
    messages = request.messages
    last = max((index for index, message in enumerate(messages) if message.role == "assistant"), default=0)
    before: int = messages[last].native.get(_COUNTED, {}).get(_key(target, request, last), 0) if last else 0
    # A chat template may drop earlier reasoning, and show the tools only after a user's message.
    if not before or any(message.native.keys() - {_COUNTED} for message in messages[:last]):
        return 0
    tools = sum(len(tool.encoded()) for tool in request.frame.tools) // 2
    return before - tools + _MARGIN * sum(sizes[last + 1 :])


def _key(target: ModelTarget, request: ModelRequest, count: int) -> str:
    """Names the request as far as its first `count` messages."""
    said = (f"{len(m.content)} {len(m.attachments)} {len(m.calls)}" for m in request.messages[:count])
    return digest(target.name, request.frame.system, str(len(request.frame.tools)), *said, length=8)


def _is_a_context_size(tokens: int) -> bool:
    """A single message that is too long is cut to a power of two, give or take the template's tokens."""
    return tokens >= 500 and abs(tokens - (1 << (tokens + 4).bit_length() - 1)) <= 4


def _text_of(message: Message) -> str:
    """What every chat template shows of a message. Some leave out the text beside a tool call."""
    return "" if message.calls else as_text(message) if message.attachments else message.content


def _words_in(text: str) -> int:
    if (count := _words.get(key := (hash(text), len(text)))) is None:
        # Some proxies estimate a token for every four characters, however short the words are.
        count = _words[key] = min(_WORD.subn("", text)[1], len(text) * 2 // 7)
    return count
