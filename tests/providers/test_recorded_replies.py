"""Replies that real providers gave, from Pydantic AI's recordings. They are kept outside the project."""

import json
from pathlib import Path

import pytest

from perdure import Endpoint
from perdure.activities.providers.config import API_VARIABLE
from support.models import ask, failure_of
from support.web import reply

FILE = Path(__file__).parents[3] / "shared/provider-replies/replies.jsonl"
RECORDS = [json.loads(line) for line in FILE.read_bytes().splitlines()] if FILE.exists() else []
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: f"{record['host']}-{record['api']}")
async def test_a_recorded_reply_is_read_as_what_it_says(server, site, monkeypatch, record):
    api, expected = record["api"], dict(record["expect"])
    site.routes[PATHS[api]] = reply(record["body"].encode(), record["status"])
    if api != "messages":
        monkeypatch.setenv(API_VARIABLE, api)
    provider = "anthropic" if api == "messages" else "openai"
    model = Endpoint(f"{provider}/{record['model']}", base_url=f"{site.url}/v1")
    if expected.pop("fails", False):
        failure = await failure_of(model)
        assert failure.retryable == (record["status"] == 429 or "tool_use_failed" in record["body"])
        return
    got = await ask(model)
    read = {
        "text": got.message.content.strip(),
        "calls": [[call.name, call.args] for call in got.message.calls],
        **got.usage.to_dict(),
    }
    assert {name: read[name] for name in expected} == expected
    assert got.model and got.id in record["body"] and (got.id or "snowflake" in record["host"])
