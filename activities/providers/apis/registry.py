"""The model APIs that an `Endpoint` speaks, by the name that a `Dialect` gives them."""

from perdure.activities.providers.apis.chat_reply import ChatParser
from perdure.activities.providers.apis.chat_request import ChatWriter
from perdure.activities.providers.apis.encoding import Writer
from perdure.activities.providers.apis.messages_reply import MessagesParser
from perdure.activities.providers.apis.messages_request import MessagesWriter
from perdure.activities.providers.apis.responses import ResponsesParser, ResponsesWriter
from perdure.activities.providers.sse import ReplyParser
from perdure.core.providers import Api

APIS: dict[Api, tuple[type[Writer], type[ReplyParser]]] = {
    "chat": (ChatWriter, ChatParser),
    "responses": (ResponsesWriter, ResponsesParser),
    "messages": (MessagesWriter, MessagesParser),
}
