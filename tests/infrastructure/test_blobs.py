import asyncio
import concurrent.futures
import os
import threading

import pytest
from hypothesis import given, settings, strategies as st

from perdure.activities.storage import blobs as blobs_module
from perdure.activities.storage.blobs import Blobs
from perdure.activities.storage.keyring import MAGIC, Keyring
from perdure.core.errors import ConfigurationError, StoreError
from perdure.core.messages import BlobRef
from support.relay import free_ports

OLD, NEW = "old:" + "1" * 64, "new:" + "2" * 64


@pytest.fixture(params=["directory", pytest.param("s3", marks=pytest.mark.soak)])
def location(request, tmp_path):
    if request.param == "directory":
        return str(tmp_path / "store")
    request.getfixturevalue("aws")
    return f"s3://runs/{tmp_path.name}"


async def test_blobs_come_back_whole_and_are_deleted_by_scope(location):
    blobs, large = Blobs.at(location), os.urandom(20 * 1024 * 1024)
    await blobs.check()
    ref, same, empty = await asyncio.gather(
        blobs.put("run", large), blobs.put("run", large), blobs.put("run", b"")
    )
    other = await blobs.put("run2", MAGIC + b"only looks encrypted")

    assert (ref, ref.size) == (same, len(large))
    assert await Blobs.at(location).get(ref) == large
    assert await blobs.get(empty) == b""
    assert await blobs.keys("run") == sorted([ref.key, empty.key])
    assert (await blobs.delete("run"), await blobs.delete("run")) == (2, 0)
    assert await blobs.get(other) == MAGIC + b"only looks encrypted"
    with pytest.raises(StoreError, match=f"{location} has no .*PERDURE_PAYLOAD_STORE"):
        await blobs.get(ref)


async def test_keys_rotate_and_older_blobs_still_open(location):
    clear = await Blobs.at(location).put("before", b"first words")
    old = await Blobs.at(location, Keyring(OLD)).put("run", b"second words")
    rotated = Blobs.at(location, Keyring(f"{NEW}, {OLD}"))
    new = await rotated.put("run", b"third words")

    assert [await rotated.get(ref) for ref in (clear, old, new)] == [
        b"first words",
        b"second words",
        b"third words",
    ]
    files = await rotated.dump("run")
    assert len(files) == 2 and not any(b"words" in data for data in files.values())
    assert await Blobs.holding(files, Keyring(NEW)).get(new) == b"third words"
    with pytest.raises(StoreError, match="key 'old', and PERDURE_ENCRYPTION_KEYS holds only new"):
        await Blobs.at(location, Keyring(NEW)).get(old)


@pytest.mark.soak
@pytest.mark.parametrize("fault", ["bucket", "credentials", "endpoint"])
async def test_a_failing_s3_store_is_named(aws, monkeypatch, fault):
    location = "s3://absent/x" if fault == "bucket" else "s3://runs/x"
    if fault == "credentials":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the-wrong-secret")
    if fault == "endpoint":
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_ports(1)[0]}")
    with pytest.raises(StoreError, match=f"{location}: .*AWS_ENDPOINT_URL") as caught:
        await Blobs.at(location).get(BlobRef(key="run/" + "0" * 64, size=1))
    assert "the-wrong-secret" not in str(caught.value)


@pytest.mark.parametrize("keys", [None, OLD])
async def test_a_changed_or_swapped_file_is_refused(tmp_path, keys):
    blobs = Blobs.at(tmp_path, Keyring(keys))
    first, second = await blobs.put("run", b"pay 10"), await blobs.put("run", b"pay 99")
    (tmp_path / first.key).write_bytes((tmp_path / second.key).read_bytes())
    (tmp_path / second.key).write_bytes((tmp_path / second.key).read_bytes()[:-1])
    for ref in (first, second):
        with pytest.raises(StoreError, match="Restore"):
            await blobs.get(ref)
    assert await blobs.get(await blobs.put("run", b"pay 10")) == b"pay 10"


async def test_scopes_and_keys_stay_inside_the_store_in_private_files(tmp_path):
    store = tmp_path / "my store"
    blobs = Blobs.at(store.as_uri())
    scopes = ["", ".", "..", "../outside", str(tmp_path), "a/b", "a_b", "A_B", "\0", "é" * 999, "\ud800"]
    refs = [await blobs.put(scope, b"data") for scope in scopes]

    assert list(tmp_path.iterdir()) == [store]
    assert len({ref.key.lower() for ref in refs}) == len(scopes)
    assert {(store / ref.key).stat().st_mode & 0o777 for ref in refs} == {0o600}
    for key in ("../" + refs[0].key, str(store / refs[0].key), refs[0].key + "\n", ""):
        with pytest.raises(StoreError, match="is not a key"):
            await blobs.get(BlobRef(key=key, size=4))
    assert [await blobs.delete(scope) for scope in scopes] == [1] * len(scopes)
    assert [path.name for path in store.iterdir()] == [".store-id"]


async def test_an_unwritable_directory_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match=f"Cannot write to the payload store {tmp_path}/file/store"):
        await Blobs.at(tmp_path / "file" / "store").put("run", b"data")


async def test_a_stuck_disk_is_reported(tmp_path, monkeypatch):
    blobs = Blobs.at(tmp_path)
    ref = await blobs.put("run", b"data")
    (tmp_path / ref.key).unlink()
    os.mkfifo(tmp_path / ref.key)
    monkeypatch.setattr(blobs_module, "_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(StoreError, match="no answer"):
        await blobs.get(ref)
    (tmp_path / ref.key).write_bytes(b"")


async def test_the_store_works_while_the_loops_thread_pool_is_full(tmp_path):
    loop, done = asyncio.get_running_loop(), threading.Event()
    loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(1))
    busy = loop.run_in_executor(None, done.wait)
    try:
        blobs = Blobs.at(tmp_path)
        assert await blobs.get(await blobs.put("run", b"data")) == b"data"
    finally:
        done.set()
        await busy


@pytest.mark.parametrize("text", ["gs://bucket", "s3://", "file://relative/path", "s3://id:hunter2@bucket"])
def test_other_locations_are_refused_without_being_quoted(text):
    with pytest.raises(ConfigurationError, match="PERDURE_PAYLOAD_STORE") as caught:
        Blobs.at(text)
    assert "hunter2" not in str(caught.value)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.binary(max_size=200), st.integers(min_value=len(MAGIC), max_value=400))
def test_sealed_bytes_open_only_unchanged(data, place):
    keys = Keyring(OLD)
    sealed = bytearray(keys.seal(data))
    assert keys.open(bytes(sealed)) == data and keys.seal(data) != sealed
    sealed[min(place, len(sealed) - 1)] ^= 1
    with pytest.raises(ConfigurationError):
        keys.open(bytes(sealed))
