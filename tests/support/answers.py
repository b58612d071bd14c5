"""Read a stream as a viewer does, and hold a model in the middle of a sentence."""

import asyncio
import threading

from perdure import Message
from perdure.core.model import ModelReply


def shown(events, agent=None):
    """The text that a viewer holds of an agent's latest turn, once it has seen these events."""
    text = ""
    for event in events:
        if agent in (None, event.agent):
            if event.type in ("thinking", "reset"):
                text = ""
            elif event.type == "text_delta":
                text += event.content
    return text


def of_type(events, kind):
    return [event for event in events if event.type == kind]


def read_until(stream, condition):
    """The events up to the first of which `condition(events)` holds."""
    events = []
    for event in stream:
        events.append(event)
        if condition(events):
            return events
    raise AssertionError(f"The stream ended first: {events}")


class Hesitant:
    """A model that says its first words, and the rest once `go` is set."""

    name = "test/hesitant"

    def __init__(self, first, rest):
        self.first, self.rest, self.go = first, rest, threading.Event()

    async def complete(self, request, on_text):
        on_text(self.first)
        while not self.go.is_set():
            await asyncio.sleep(0.01)
        on_text(self.rest)
        return ModelReply(message=Message(role="assistant", content=self.first + self.rest))
