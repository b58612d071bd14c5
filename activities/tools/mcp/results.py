"""Turn what an MCP tool returned into what a model can read."""

import json
from typing import Any

from mcp import types


def result_value(result: types.CallToolResult) -> Any:
    """The text, the structured content, or both when the text says less than the structure."""
    texts = [text for block in result.content if (text := _described(block)).strip()]
    structured = result.structured_content
    if structured is None:
        return "\n".join(texts)
    if not texts:
        return structured
    # Servers wrap a value that is not an object as `{"result": value}`, and give a list one block an item.
    is_wrapped = isinstance(structured, dict) and structured.keys() == {"result"}
    value = structured["result"] if is_wrapped else structured
    parsed = [_parsed(text) for text in texts]
    if isinstance(value, list) and value in (texts, parsed):
        return value
    if structured not in parsed and value not in (*parsed, *texts):
        texts.append(json.dumps(structured, ensure_ascii=False))
    return "\n".join(texts)


def _described(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ImageContent | types.AudioContent):
        return f"[{block.type}: {block.mime_type}, {_size(block.data)}]"
    if isinstance(block, types.ResourceLink):
        return f"[link: {', '.join(filter(None, (block.name, block.uri, block.description)))}]"
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return f"[resource: {resource.uri}]\n{resource.text}"
    return f"[resource: {resource.uri}, {resource.mime_type or 'binary'}, {_size(resource.blob)}]"


def _size(base64: str) -> str:
    return f"{len(base64.rstrip('=')) * 3 // 4:,} bytes"


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
