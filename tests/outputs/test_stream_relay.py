"""Text reaches other processes through a real Valkey server, and losing that server loses none."""

import secrets
import subprocess

import pytest
import redis

from perdure import AgentRuntime, ConfigurationError
from perdure.worker.embedded.download import conda_program
from perdure.worker.settings import Settings
from support.answers import of_type, shown
from support.durable import unique
from support.processes import eventually
from support.relay import free_ports

WRITER = """
    import asyncio, os, perdure
    from perdure.core.messages import Message
    from perdure.core.model import ModelReply

    class Writer:
        name = "custom/writer"

        async def complete(self, request, on_text):
            for part in ("first ", "second ", "third"):
                while not os.path.exists(part.strip()):
                    await asyncio.sleep(0.01)
                on_text(part)
            return ModelReply(message=Message(role="assistant", content="first second third"))

    agent = perdure.Agent("writer", Writer())
"""


@pytest.fixture
def valkey(tmp_path, monkeypatch, perdure_env):
    [port] = free_ports(1)
    program = conda_program("valkey-server", "9.1.0", "valkey-server")
    options = ("--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", "a-test-password")
    with subprocess.Popen([program, *options], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        next(line for line in server.stdout if "Ready to accept" in line)
        monkeypatch.setenv("PERDURE_STREAM_URL", f"valkey://:a-test-password@127.0.0.1:{port}")
        monkeypatch.setenv("PERDURE_ENCRYPTION_KEYS", secrets.token_hex(32))
        server.client = redis.Redis("127.0.0.1", port, password="a-test-password")
        yield server
        server.kill()


@pytest.fixture
def writing(valkey, processes):
    """A run, and the worker that writes each part of its answer once a file of that name exists."""
    processes.write("writer.py", WRITER)
    processes.write("first", "")
    worker = processes.worker("writer", "agent", task_queue=(queue := unique("relay")))
    with AgentRuntime(worker=False, task_queue=queue) as client:
        eventually(lambda: [entry for entry in client.agents() if entry.queue == queue])
        yield client.start("writer", "Go", stream=True), worker


def next_text(events, seen):
    for event in events:
        seen.append(event)
        if event.type == "text_delta":
            return event.content


def test_text_travels_encrypted_and_a_late_viewer_gets_it_from_the_start(valkey, writing, processes):
    run, _ = writing
    [key] = eventually(valkey.client.keys)
    assert b"first" not in valkey.client.lindex(key, 0) and 0 < valkey.client.ttl(key) <= 60

    events, seen = run.events(), []
    assert next_text(events, seen) == "first "
    eventually(lambda: valkey.client.pubsub_numsub(key)[0][1])
    processes.write("second", "")
    assert next_text(events, seen) == "second "
    processes.write("third", "")
    seen += events

    assert shown(seen) == "first second third" and not of_type(seen, "reset")
    eventually(lambda: not valkey.client.pubsub_numsub(key)[0][1])


def test_losing_the_server_loses_no_text(valkey, writing, processes):
    run, worker = writing
    events, seen = run.events(), []
    assert next_text(events, seen) == "first "
    valkey.kill()
    valkey.wait()
    processes.write("second", "")
    assert next_text(events, seen) == "second "
    processes.write("third", "")
    seen += events

    assert shown(seen) == run.wait().output == "first second third"
    eventually(lambda: "PERDURE_STREAM_URL fails" in worker.output)
    assert "a-test-password" not in worker.output


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("cache:6379", "redis://cache:6379"),
        (' "REDIS://cache" ', "redis://cache"),
        ("valkeys://me:pw@cache:1/2", "rediss://me:pw@cache:1/2"),
        ("unix:///run/valkey.sock", "unix:///run/valkey.sock"),
    ],
)
def test_an_address_works_as_people_type_it(typed, read):
    assert Settings(stream_url=typed).stream_url.get_secret_value() == read


@pytest.mark.parametrize("typed", ["http://cache", "redis://:hunter2pass@cache:port", "redis://"])
def test_a_wrong_address_is_named_and_not_quoted(typed):
    with pytest.raises(
        ConfigurationError, match="PERDURE_STREAM_URL is not valid: expected redis://"
    ) as caught:
        Settings(stream_url=typed)
    assert "hunter2pass" not in str(caught.value)
