"""A TCP relay on loopback that puts a server at a distance, and can stall like a bad network."""

import asyncio
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager, suppress


class Network:
    """Relays every connection made to `address` on to `target`, a `host:port`. Use it as a context manager.

    A round trip takes `round_trip_seconds` longer. During a stall no byte moves either way, no connection
    is closed or refused, and nothing is lost.
    """

    def __init__(self, target, round_trip_seconds=0.0):
        self._host, _, self._port = target.rpartition(":")
        self._delay = round_trip_seconds / 2
        self._flowing = asyncio.Event()
        self._flowing.set()

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.address = f"127.0.0.1:{listener.getsockname()[1]}"
        self._stop, started = Future(), Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(listener, started)), name="test-network", daemon=True
        )
        self._thread.start()
        self._loop = started.result()
        return self

    def __exit__(self, *_):
        self._stop.set_result(None)
        self._thread.join(10)

    def stall(self):
        """Hold all bytes from the moment this returns."""
        self._do(self._flowing.clear)

    def resume(self):
        """Deliver what was held, in order."""
        self._do(self._flowing.set)

    @contextmanager
    def stalled(self):
        self.stall()
        try:
            yield
        finally:
            self.resume()

    def _do(self, change):
        done = Future()
        self._loop.call_soon_threadsafe(lambda: done.set_result(change()))
        done.result()

    async def _serve(self, listener, started):
        server = await asyncio.start_server(self._connect, sock=listener, backlog=1024)
        started.set_result(asyncio.get_running_loop())
        await asyncio.wrap_future(self._stop)
        server.close()

    async def _connect(self, from_client, to_client):
        to_client.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        to_server = None
        try:
            await self._flowing.wait()
            from_server, to_server = await asyncio.open_connection(self._host.strip("[]"), self._port)
            await asyncio.gather(self._carry(from_client, to_server), self._carry(from_server, to_client))
        except (OSError, asyncio.CancelledError):
            pass  # The client sees its connection close, as it would with no relay.
        finally:
            for writer in filter(None, (to_client, to_server)):
                writer.close()

    async def _carry(self, reader, writer):
        """Pass bytes one way. The end of the stream is delayed and held like any other bytes."""
        in_transit = asyncio.Queue()

        async def receive():
            with suppress(OSError):
                while data := await reader.read(1 << 18):
                    in_transit.put_nowait((time.monotonic() + self._delay, data))
            in_transit.put_nowait((time.monotonic() + self._delay, b""))

        receiving = asyncio.create_task(receive())
        try:
            while True:
                due, data = await in_transit.get()
                await asyncio.sleep(due - time.monotonic())
                await self._flowing.wait()
                if not data:
                    return
                writer.write(data)
                await writer.drain()
        finally:
            receiving.cancel()
            writer.close()
