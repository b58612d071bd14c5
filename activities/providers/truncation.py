"""Notice from a reply's token count that a server, such as Ollama, cut the prompt to fit its context.

No tokenizer is at hand, but every one gives at least a token to a word. So a count is too low if it is
below the prompt's words, or if it has grown by less than the words that were added since the last turn.
"""

import re
from collections.abc import Sequence

from cachetools import LRUCache

from perdure.activities.providers.config import ModelTarget
from perdure.core.context_window import as_text
from perdure.core.messages import Message
from perdure.core.model import ModelFailure, ModelReply, ModelRequest

_WORD = re.compile("[\u0e00-\u0eff\u3040-\u9fff]{1,4}|[0-9]{1,8}|[^\\W\\d_]{1,16}")
_MARGIN = 0.8
_MIN_MISSING_WORDS = 100
_HIDES_CACHED_TOKENS = re.compile(r"claude|sonnet|opus|haiku|gemini|gpt-[4-9]", re.IGNORECASE)
"""These refuse a long prompt themselves, and a proxy may leave their cached tokens out of its count."""

_words: LRUCache[tuple[int, int], int] = LRUCache(20_000)
_counted: LRUCache[tuple[object, ...], int] = LRUCache(10_000)
"""The input tokens that were reported for a request, by its model and its size."""


def check(target: ModelTarget, request: ModelRequest, reply: ModelReply) -> None:
    """Raise a `context_overflow` if the server has read only a part of the request."""
    tokens = reply.usage.input_tokens
    is_ollama = target.name.startswith("ollama/") or ":11434" in target.address.base
    if reply.id.startswith("scripted-"):  # A test's counts are made up, unless they look otherwise.
        is_real = tokens >= 256 and tokens % 100 != 0
    else:  # Ollama drops whole messages, so little may be left.
        is_real = tokens >= (16 if is_ollama else 256)
    if not is_real or target.address.host or (not is_ollama and _HIDES_CACHED_TOKENS.search(target.model)):
        return
    sizes = [_words_in(request.frame.system), *(_words_in(_text_of(message)) for message in request.messages)]
    least = _MARGIN * sum(sizes)
    if is_ollama:
        least = max(least, _after_last_turn(target, request, sizes))
    is_full = is_ollama and _is_a_context_size(tokens) and sum(sizes) > 0.7 * tokens
    if is_full or tokens + _MIN_MISSING_WORDS < least:
        advice = (
            "set OLLAMA_CONTEXT_LENGTH, or num_ctx in its Modelfile" if is_ollama else "give it a larger one"
        )
        raise ModelFailure(
            "context_overflow",
            f"The server read {tokens} tokens of a prompt of {sum(sizes)} words or more, so it has cut the "
            f"prompt to fit its context. Shorten the prompt, or {advice}.",
            usage=reply.usage,
        )
    _counted[_key(target, request, sizes)] = tokens


def _after_last_turn(target: ModelTarget, request: ModelRequest, sizes: Sequence[int]) -> float:
    """The fewest tokens that the request can have, given the count of the one that it extends."""
    messages = request.messages
    last = max((index for index, message in enumerate(messages) if message.role == "assistant"), default=0)
    before = _counted.get(_key(target, request, sizes[: last + 1]))
    # A chat template may drop earlier reasoning, and show the tools only after a user's message.
    if not before or any(message.native for message in messages[:last]):
        return 0
    tools = sum(len(tool.encoded()) for tool in request.frame.tools) // 2
    return before - tools + _MARGIN * sum(sizes[last + 1 :])


def _key(target: ModelTarget, request: ModelRequest, sizes: Sequence[int]) -> tuple[object, ...]:
    shown = request.messages[: len(sizes) - 1]
    said = tuple((message.content, len(message.attachments), len(message.calls)) for message in shown)
    return target.address.base, target.model, len(request.frame.tools), hash((request.frame.system, said))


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
