"""A worker whose keys or payload store would strand runs is refused, and an unmounted store is waited for."""

import secrets
import shutil

import pytest

from perdure import Agent, AgentRuntime, ConfigurationError
from perdure.activities.storage.blobs import Blobs
from perdure.core.errors import StoreError
from perdure.testing import says, scripted
from support.processes import eventually
from support.store import Store

OLD, NEW, NAMESAKE = (f"{name}:{secrets.token_hex(32)}" for name in ("old", "new", "old"))
LARGE = "x" * 40_000


@pytest.fixture
def desk(perdure_env):
    return Agent("desk", scripted(says(LARGE)))


def serving(agent, **settings):
    runtime = AgentRuntime(**settings)
    try:
        runtime.register(agent)
    except BaseException:
        runtime.shutdown()
        raise
    return runtime


def assert_refused(agent, message, **settings):
    with AgentRuntime(**settings) as stranger:
        for request in (lambda: stranger.register(agent), lambda: stranger.start(agent, "Go")):
            with pytest.raises(ConfigurationError, match=message):
                request()


def test_a_worker_with_other_keys_is_refused_and_locks_nobody_out(desk):
    with serving(desk, encryption_keys=OLD):
        for keys in (None, NEW, NAMESAKE):
            assert_refused(desk, "a key that this process lacks.*ENCRYPTION_KEYS", encryption_keys=keys)
        assert_refused(desk, "lacks the key that this process encrypts", encryption_keys=f"{NEW},{OLD}")
        with AgentRuntime(worker=False, encryption_keys=OLD) as client:
            assert client.run("desk", "Go").output == LARGE


def test_keys_rotate_beside_live_workers_and_change_freely_once_none_is_left(desk):
    with serving(desk):
        assert_refused(desk, "to turn encryption on, stop", encryption_keys=OLD)
    worker = serving(desk, encryption_keys=OLD)
    for keys in (f"{OLD},{NEW}", f"{NEW},{OLD}", NEW):
        with worker:
            worker = serving(desk, encryption_keys=keys)
    worker.shutdown()
    with serving(desk, encryption_keys=NAMESAKE) as replaced:
        assert replaced.run("desk", "Go").output == LARGE


def test_a_worker_with_another_store_is_refused_whatever_the_paths(desk, tmp_path):
    store, typo, link, copy = (tmp_path / name for name in ("store", "typo", "link", "copy"))
    with serving(desk, payload_store=store):
        assert_refused(desk, "another payload store than .*typo.*PAYLOAD_STORE", payload_store=typo)
        assert not typo.exists()
        link.symlink_to(store)
        for same in (link, shutil.copytree(store, copy)):
            serving(desk, payload_store=same).shutdown()
    shutil.rmtree(store)
    with serving(desk, payload_store=store) as afresh:
        assert afresh.run("desk", "Go").output == LARGE


def test_buckets_are_compared_too_unless_they_are_away(desk, tmp_path, monkeypatch):
    def is_refused():
        try:
            serving(desk, payload_store="s3://payloads/typo").shutdown()
        except ConfigurationError as error:
            return "another payload store" in str(error)

    monkeypatch.setattr("perdure.activities.storage.blobs._ID_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr("perdure.sdk.client.presence.RENEW_SECONDS", 0.2)
    with Store(tmp_path / "bucket") as store:
        for name, value in store.env.items():
            monkeypatch.setenv(name, value)
        with serving(desk):
            eventually(store.keys)
            eventually(is_refused)
            with store.failing("away"):
                serving(desk).shutdown()


def test_a_run_waits_while_its_directory_is_unmounted(desk, tmp_path):
    store = tmp_path / "store"
    with serving(desk, payload_store=store) as runtime:
        disk = store.rename(tmp_path / "disk")
        store.mkdir()
        run = runtime.start(desk, "Go")
        eventually(lambda: "restart this process" in run.get_status().waiting_for)
        assert list(store.iterdir()) == []
        disk.rename(store)
        assert run.wait().output == LARGE


async def test_only_the_return_of_the_real_store_ends_an_outage(tmp_path):
    store = tmp_path / "store"
    writer, reader, latecomer = (Blobs.at(store) for _ in range(3))
    ref = await writer.put("run", b"before")
    shutil.rmtree(store / ".store-id")  # As the first release left it.
    writer = Blobs.at(store)
    await writer.put("run", b"upgraded")
    assert await reader.get(ref) == b"before"

    disk = store.rename(tmp_path / "disk")
    for _ in ("no directory", "one that another process has made"):
        for request in (writer.put("run", b"lost"), reader.get(ref), reader.delete("run")):
            with pytest.raises(StoreError, match="unmounted"):
                await request
        await latecomer.put("other", b"under the mount point")

    shutil.rmtree(store)
    disk.rename(store)
    for blobs in (writer, latecomer):
        assert await reader.get(await blobs.put("run", b"after")) == b"after"
