"""Change the workers of this process from outside. Workers in other processes stay as they are."""

import asyncio
import dataclasses
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from temporalio.client import Client
from temporalio.service import ServiceClient
from temporalio.worker import ActivityInboundInterceptor, Interceptor, Worker

from perdure.worker import pool
from support.network import Network


def set_options(patch, **options):
    """Override arguments of every Temporal `Worker`."""
    create = Worker.__init__
    patch.setattr(Worker, "__init__", lambda self, client, **own: create(self, client, **own | options))


class OnActivity(Interceptor):
    """Calls `callback` with no arguments as each activity begins."""

    def __init__(self, callback):
        self._callback = callback

    def intercept_activity(self, next):
        callback = self._callback

        class Inbound(ActivityInboundInterceptor):
            async def execute_activity(self, input):
                callback()
                return await super().execute_activity(input)

        return Inbound(next)


class Tripwire:
    """Lets a fault begin just as a chosen activity does, on any worker."""

    def __init__(self, patch):
        self._on_activity, create = lambda: None, Worker.__init__

        def create_watched(worker, client, interceptors=(), **options):
            watching = OnActivity(lambda: self._on_activity())
            create(worker, client, interceptors=[watching, *interceptors], **options)

        patch.setattr(Worker, "__init__", create_watched)

    @contextmanager
    def set(self, activities, fault, seconds):
        """Enter the context `fault` after this many activities, for `seconds` or until this block ends."""
        seen, begun, over = itertools.count(), threading.Event(), threading.Event()

        def hold():
            with fault:
                begun.set()
                over.wait(seconds)

        def on_activity():
            if next(seen) == activities:
                holder.start()
                begun.wait()

        holder, self._on_activity = threading.Thread(target=hold, daemon=True), on_activity
        try:
            yield
        finally:
            self._on_activity = lambda: None
            over.set()
            if holder.ident:
                holder.join()


class WorkerNetworks:
    """Connects each runtime's workers through a relay of their own, so that they stall and clients do not."""

    def __init__(self, patch):
        self._networks, self._stalls, self._lock = {}, 0, threading.Lock()
        create, shutdown = pool.WorkerPool.__init__, pool.WorkerPool.shutdown

        def create_relayed(workers, connection, *args, **options):
            network = Network(connection.address).__enter__()
            create(workers, _reconnected(connection, network.address), *args, **options)
            with self._lock:
                self._networks[workers] = network

        async def shut_relayed(workers):
            try:
                await shutdown(workers)
            finally:
                with self._lock:
                    self._networks.pop(workers).__exit__()

        patch.setattr(pool.WorkerPool, "__init__", create_relayed)
        patch.setattr(pool.WorkerPool, "shutdown", shut_relayed)

    @contextmanager
    def stalled(self):
        """Cut off every worker until the last of any overlapping blocks ends."""
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change):
        with self._lock:
            self._stalls += change
            for network in self._networks.values():
                network.stall() if self._stalls else network.resume()


def _reconnected(connection, address):
    client = connection.client
    config = dataclasses.replace(client.service_client.config, target_host=address)
    with ThreadPoolExecutor(1) as thread:  # The caller's thread is running an event loop.
        service = thread.submit(asyncio.run, ServiceClient.connect(config)).result()
    options = {**client.config(active_config=True), "service_client": service, "plugins": []}
    return dataclasses.replace(connection, client=Client(**options))


def double_pools(patch):
    """Give every runtime a second set of workers, which shares its functions and nothing else."""
    create, poll, shutdown = pool.WorkerPool.__init__, pool.WorkerPool.poll, pool.WorkerPool.shutdown

    def create_both(first, connection, *args, **options):
        create(first, connection, *args, **options)
        first.twin = object.__new__(pool.WorkerPool)
        with patch.context() as meanwhile:
            meanwhile.setattr(pool, "Registry", lambda *_: first.registry)
            # Temporal refuses two workers with one connection and task queue.
            create(first.twin, _reconnected(connection, connection.address), *args, **options)

    async def poll_both(first, queue):
        await asyncio.gather(poll(first, queue), poll(first.twin, queue))

    async def shut_both(first):
        await asyncio.gather(shutdown(first), shutdown(first.twin))

    patch.setattr(pool.WorkerPool, "__init__", create_both)
    patch.setattr(pool.WorkerPool, "poll", poll_both)
    patch.setattr(pool.WorkerPool, "shutdown", shut_both)
