"""Temporal servers other than the embedded one: a dev server with stock settings, or any that is up."""

import json
import random
import re
import secrets
import socket
import subprocess
import time
import urllib.request
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from perdure.worker.embedded.command import server_environment, temporal_binary
from support.processes import eventually

_METRICS_FLUSH_SECONDS = 1.5
_NAMESPACE_SPREAD_SECONDS = 2.5


class StockServer:
    """A dev server on loopback, with its file and log in `folder`. Use it as a context manager.

    It knows none of Perdure's search attributes, and reports to nobody.

    Args:
        config: Dynamic configuration, such as `{"frontend.namespaceRPS": 25}`.
        retention_seconds: How long the namespace `default` keeps a closed run. The default is a day.
    """

    def __init__(self, folder, config=None, *, retention_seconds=None):
        self.folder, self._retention = Path(folder), retention_seconds
        self._config = {"frontend.enableServerVersionCheck": False, **(config or {})}
        if retention_seconds:
            self._config |= {
                "system.namespaceMinRetentionLocal": "1s",
                "history.retentionTimerJitterDuration": "1ms",
                "system.namespaceCacheRefreshInterval": "500ms",
            }
        self._port, self._metrics_port = _free_port(), _free_port()
        self.address = f"127.0.0.1:{self._port}"

    @property
    def env(self):
        """The variables that send a runtime here."""
        return {"PERDURE_ADDRESS": self.address}

    @property
    def pid(self):
        return self._process.pid

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self.start()
            if self._retention:
                update = ("operator", "namespace", "update", "--namespace", "default")
                eventually(lambda: _cli(self.address, *update, "--retention", f"{self._retention}s"))
                time.sleep(1)  # Until the server's cache of namespaces has it.
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """Start it on the same file and address as before, and wait until it answers."""
        command = [
            *(temporal_binary(), "server", "start-dev", "--headless", "--log-level", "error"),
            *("--ip", "127.0.0.1", "--port", self._port, "--metrics-port", self._metrics_port),
            *("--db-filename", "temporal.db"),
            # The file survives a killed process without waiting for the disk, which one shard cannot afford.
            *("--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=OFF"),
            *(f"--dynamic-config-value={name}={json.dumps(value)}" for name, value in self._config.items()),
        ]
        with (self.folder / "server.log").open("ab") as log:
            self._process = subprocess.Popen(
                list(map(str, command)),
                cwd=self.folder,
                env=server_environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        eventually(self._answers, every=0.2)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def actions(self):
        """How many actions it has counted since it started. Temporal Cloud bills by these."""
        return self.actions_by_type().total()

    def actions_by_type(self, namespace="default"):
        """The same as a `Counter`, by names such as `grpc_RecordActivityTaskHeartbeat`."""
        time.sleep(_METRICS_FLUSH_SECONDS)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self._metrics_port}/metrics", timeout=30) as page:
            text = page.read().decode()
        counts = Counter()
        for labels, value in re.findall(r"^action\{(.*)\} (\S+)$", text, re.MULTILINE):
            if f'namespace="{namespace}"' in labels:
                counts[re.search(r'action_type="(.*?)"', labels)[1]] += round(float(value))
        return counts

    def _answers(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"The server ended: {(self.folder / 'server.log').read_text()[-1000:]}")
        return _cli(self.address, "operator", "namespace", "describe", "--namespace", "default")


def _free_port():
    """A port below the ephemeral range, so that no outgoing connection takes it during a restart."""
    while True:
        try:
            with socket.create_server(("127.0.0.1", port := random.SystemRandom().randrange(10_000, 20_000))):
                return port
        except OSError:
            continue


@contextmanager
def namespace_on(address, namespace=None):
    """Give the variables that send a runtime to a server that is already running.

    Without a `namespace`, a new one is made and then deleted, since claims and served agents outlive runs.
    """
    name = namespace or f"perduretest{secrets.token_hex(4)}"
    if not namespace:
        if not _cli(address, "operator", "namespace", "create", "--namespace", name):
            raise RuntimeError(f"Cannot make a namespace at {address}. Check the address, or name one.")
        eventually(lambda: _cli(address, "workflow", "count", "--namespace", name), every=0.5)
        time.sleep(_NAMESPACE_SPREAD_SECONDS)
    try:
        yield {"PERDURE_ADDRESS": address, "PERDURE_NAMESPACE": name}
    finally:
        if not namespace:
            _cli(address, "operator", "namespace", "delete", "--namespace", name, "--yes")


def _cli(address, *args):
    """Run a command of Temporal's CLI, with none of the caller's settings, and say whether it succeeded."""
    options = ("--address", address, "--disable-config-file", "--command-timeout", "30s")
    ended = subprocess.run(
        [temporal_binary(), *args, *options], env=server_environment(), capture_output=True
    )
    return ended.returncode == 0
