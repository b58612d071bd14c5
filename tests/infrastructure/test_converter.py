import base64
import dataclasses
import datetime
import os

import pytest
from hypothesis import given, settings, strategies as st
from pydantic import BaseModel
from temporalio.api.common.v1 import Payload, WorkflowType
from temporalio.client import WorkflowFailureError
from temporalio.common import RawValue
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from perdure.activities.storage.blobs import Blobs
from perdure.core.base import Frozen
from perdure.core.errors import ConfigurationError, StoreError
from perdure.core.limits import EXTERNAL_PAYLOAD_BYTES
from perdure.worker.connection import connect
from perdure.worker.converter import Payloads, data_converter
from perdure.worker.settings import Settings
from support.relay import Relay, relay_worker, start


class Note(Frozen):
    text: str = ""
    tags: tuple[int, ...] = ()


class Order(BaseModel):
    due: datetime.date
    cents: int = 0


@dataclasses.dataclass
class Basket:
    orders: list[Order]


def new_key():
    return base64.b64encode(os.urandom(32)).decode()


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        (None, Note | None),
        (None, Note),
        (Note(text="é"), Note | None),
        ([Note(), Note(tags=(1,))], list[Note]),
        ((Note(text="a"),), tuple[Note, ...]),
        ([], list[Note]),
        ({"a": Note(text="b")}, dict[str, Note]),
        ({"a": [1, None]}, None),
        ("text", str),
        (b"\xff", bytes),
        (WorkflowType(name="x"), WorkflowType),
        (RawValue(Payload(metadata={"encoding": b"json/plain"}, data=b"not json")), RawValue),
        (Basket([Order(due=datetime.date(2030, 1, 2))]), Basket),
    ],
)
@pytest.mark.parametrize("keys", [None, "ab" * 32])
async def test_values_come_back_as_they_went(value, hint, keys):
    converter = data_converter(Settings(encryption_keys=keys))
    assert await converter.decode(await converter.encode([value]), [hint]) == [value]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.builds(Note, text=st.text(), tags=st.lists(st.integers()).map(tuple)))
def test_a_record_is_plain_json_without_its_defaults(note):
    payload = Payloads().to_payload(note)
    assert (dict(payload.metadata), payload.data) == ({"encoding": b"json/plain"}, note.encoded())
    assert Payloads().from_payload(payload, Note) == note


async def test_large_payloads_are_filed_under_the_root_run_and_replay_from_a_dump(shared_server, tmp_path):
    options = Settings(address=shared_server.address, payload_store=tmp_path / "store")
    connection, text = await connect(options), "x" * 3_000_000
    async with relay_worker(connection.client) as worker:
        run = await start(worker, "child", text)
        assert await run.result() == text.upper() + "!"

    files = await connection.blobs.dump(run.id)
    assert len(files) >= 3 and len(list((tmp_path / "store").glob("[!.]*"))) == 1
    history = await run.fetch_history()
    assert sum(event.ByteSize() for event in history.events) < EXTERNAL_PAYLOAD_BYTES
    assert await connection.blobs.delete(run.id) == len(files)
    await Replayer(
        workflows=[Relay],
        workflow_runner=UnsandboxedWorkflowRunner(),
        data_converter=data_converter(options, Blobs.holding(files)),
    ).replay_workflow(history)
    with pytest.raises(StoreError, match=f"{tmp_path}/store has no"):
        await run.result()


async def test_a_store_that_cannot_take_an_input_is_named(shared_server, tmp_path):
    (tmp_path / "file").touch()
    connection = await connect(Settings(address=shared_server.address, payload_store=tmp_path / "file"))
    with pytest.raises(StoreError, match=f"Cannot write to the payload store {tmp_path}/file"):
        await connection.client.start_workflow("Relay", "x" * EXTERNAL_PAYLOAD_BYTES, id="a", task_queue="a")


@pytest.mark.parametrize("encrypted", [True, False])
async def test_encryption_leaves_no_content_in_the_database_or_the_store(shared_server, tmp_path, encrypted):
    options = Settings(address=shared_server.address, encryption_keys=new_key() if encrypted else None)
    connection, secret = await connect(options), f"card-{os.urandom(8).hex()}"
    async with relay_worker(connection.client) as worker:
        large = await start(worker, "child", secret * 5000, memo={"prompt": secret})
        failing = await start(worker, "fail", secret, static_summary=secret)
        waiting = await start(worker, "wait", secret)
        await waiting.signal(Relay.tell, secret)
        assert await large.result() == secret.upper() * 5000 + "!"
        assert await waiting.result() == secret
        with pytest.raises(WorkflowFailureError) as caught:
            await failing.result()

    assert caught.value.cause.message == f"gave up on {secret}"
    assert caught.value.cause.cause.cause.message == f"outer {secret}"
    assert await (await failing.describe()).memo_value("note") == secret
    for files in (shared_server.database.parent.glob("temporal.db*"), options.home.glob("payloads/*/*")):
        stored = b"".join(file.read_bytes() for file in files).lower()
        assert stored and (secret.encode() in stored) is not encrypted


async def test_keys_rotate_and_a_missing_one_is_named():
    def converter(keys):
        return data_converter(Settings(encryption_keys=keys))

    old, new = f"2030:{new_key()}", new_key()
    payloads = [(await converter(keys).encode(["text"]))[0] for keys in (None, old, [new, old])]
    assert await converter([new, old]).decode(payloads) == ["text"] * 3
    assert await converter(new).decode(payloads[2:]) == ["text"]
    for keys in (None, new):
        with pytest.raises(ConfigurationError, match="key '2030', and PERDURE_ENCRYPTION_KEYS"):
            await converter(keys).decode(payloads[1:2])
