"""The one model that all contenders call, as a process. It prints its URL, then each prompt that it holds."""

import sys

from workloads import digest, keys_for

from perdure.core.model import ModelRequest
from perdure.testing import ModelServer, Turn, calls, says

_held: set[str] = set()


def reply(request: ModelRequest) -> Turn:
    prompt = next(message.content for message in request.messages if message.role == "user")
    turns, _, size, seconds, _ = prompt.split()
    turn, delay = sum(message.role == "assistant" for message in request.messages), float(seconds)
    if delay < 0 and turn == 1 and prompt not in _held:
        _held.add(prompt)
        print(prompt, flush=True)
        delay = 600
    if turn == int(turns):
        answer = says(digest(message.content for message in request.messages if message.role == "tool"))
    else:
        answer = sum((calls("lookup", key=key, size=int(size)) for key in keys_for(prompt, turn)), Turn())
    return answer.but(delay=max(delay, 0))


if __name__ == "__main__":
    with ModelServer(reply, record=False) as server:
        print(server.url, flush=True)
        sys.stdin.read()
