"""Write a Chat Completions request."""

from perdure.activities.providers.apis import claude, encoding
from perdure.activities.providers.apis.encoding import Writer, dump
from perdure.activities.providers.apis.ordering import arrange
from perdure.activities.providers.apis.output_format import output_format
from perdure.core.base import JsonObject
from perdure.core.messages import Attachment, Message, ToolCall
from perdure.core.model import ModelFailure, ModelRequest, RequestConfig

# Google's documented stand-in for a call that Gemini did not make itself.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class ChatWriter(Writer):
    """Writes streaming Chat Completions requests in one server's dialect."""

    path = "/chat/completions"

    def body(self, request: ModelRequest) -> bytes:
        opening, messages = arrange(request, self.dialect)
        config = request.frame
        parts = self.messages.each(messages, self._message)
        for at in claude.breakpoints(messages) if self.cache_control else ():
            parts[at] = dump(self._cached(self._entry(messages[at])))
        if opening:
            parts.insert(0, self._system(config, *opening))
        elif config.system:
            parts.insert(0, self.systems.of(config, self._system))
        return encoding.joined(self.frames.of(config, self._options), b"messages", parts)

    def _options(self, config: RequestConfig) -> bytes:
        config, dialect = self.portable(config), self.dialect
        options: JsonObject = {"model": self.model, "stream": True}
        if dialect.stream_options:
            options["stream_options"] = {"include_usage": True}
        if config.tools:
            options["tools"] = [{"type": "function", "function": encoding.function(t)} for t in config.tools]
        if schema := output_format(config, dialect):
            options["response_format"] = {"type": "json_schema", "json_schema": schema}
        if config.temperature is not None:
            options["temperature"] = config.temperature
        if config.max_tokens is not None:
            options[dialect.cap] = config.max_tokens
        if config.reasoning_effort:
            options |= self._effort(config.reasoning_effort, config.max_tokens)
        return dump(options | self.extra)

    def _effort(self, effort: str, cap: int | None) -> JsonObject:
        form = self.dialect.effort
        if form == "reasoning":
            return {form: {"effort": effort}}
        if form == "reasoning_effort" or (form == "thinking_switch" and effort != "none"):
            return {"reasoning_effort": effort}
        return claude.thinking(effort, cap, self.dialect)

    def _system(self, config: RequestConfig, *opening: str) -> bytes:
        text = "\n\n".join(filter(None, (config.system, *opening)))
        return dump(self._cached({"role": "system", "content": text}))

    def _cached(self, entry: JsonObject) -> JsonObject:
        """The message, marked as a place up to which the prompt is cached if the server needs that."""
        if not self.cache_control or not (content := entry["content"]):
            return entry
        *parts, last = [_text(content)] if isinstance(content, str) else content
        return entry | {"content": [*parts, last | {"cache_control": self.cache_control}]}

    def _message(self, message: Message) -> bytes:
        return dump(self._entry(message))

    def _entry(self, message: Message) -> JsonObject:
        entry: JsonObject = {"role": message.role, "content": message.content}
        if message.role == "tool":
            if self.cache_control and not message.content.strip():
                entry["content"] = "(empty)"  # Blank text cannot be marked.
            entry["tool_call_id"] = encoding.call_id(message.call_id, self.dialect)
        elif message.role == "assistant":
            state = message.native.get(self.owner, {})
            entry |= {name: state[name] for name in self.dialect.keeps if name in state}
            if self.dialect.needs_reasoning:
                entry.setdefault("reasoning_content", "")
            if message.calls:
                entry["content"] = message.content if message.content.strip() else None
                entry["tool_calls"] = calls = [self._call(call) for call in message.calls]
                if self.dialect.needs_signature:
                    calls[0].setdefault("extra_content", _NO_SIGNATURE)
            if thought := entry.pop("thinking", None):
                said = [_text(entry["content"])] if entry["content"] else []
                entry["content"] = [{"type": "thinking", "thinking": [_text(thought)]}, *said]
        elif message.attachments:
            text = [_text(message.content)] if message.content else []
            entry["content"] = parts = [*text, *map(self._attachment, message.attachments)]
            if all(part["type"] == "text" for part in parts):
                entry["content"] = "\n\n".join(part["text"] for part in parts)
        return entry

    def _call(self, call: ToolCall) -> JsonObject:
        return {
            "id": encoding.call_id(call.id, self.dialect),
            "type": "function",
            "function": {"name": encoding.call_name(call.name), "arguments": dump(call.args).decode()},
            **call.native.get(self.owner, {}),
        }

    def _attachment(self, attachment: Attachment) -> JsonObject:
        if (text := encoding.inline_text(attachment)) is not None:
            return _text(text)
        family, _, subtype = attachment.media_type.partition("/")
        source, name = encoding.source(attachment), encoding.file_name(attachment)
        if family != "image" and self.dialect.documents == "none":
            raise encoding.unreadable(attachment, "text or images")
        if family == "audio" and attachment.data:
            audio_format = {"mpeg": "mp3", "x-wav": "wav", "wave": "wav"}.get(subtype, subtype)
            return {"type": "input_audio", "input_audio": {"data": attachment.data, "format": audio_format}}
        if family == "image" or self.dialect.documents == "image_url":
            return {"type": "image_url", "image_url": {"url": source}}
        if self.dialect.documents == "document_url":
            return {"type": "document_url", "document_url": source}
        if attachment.url and self.dialect.documents == "file":
            raise ModelFailure("bad_request", "This provider fetches only images. Attach a file by its path.")
        return {"type": "file", "file": {"filename": name, "file_data": source}}


def _text(text: str) -> JsonObject:
    return {"type": "text", "text": text}
