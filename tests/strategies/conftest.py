import secrets

import pytest

from perdure import AgentRuntime


class Database:
    """Stands for a live client that cannot be written as JSON."""

    def owner_of(self, order_id):
        return f"owner of {order_id}"


@pytest.fixture(scope="session")
def _shared(perdure_server):
    held = []
    yield held
    for runtime in held:
        runtime.shutdown()


@pytest.fixture
def runtime(perdure_env, _shared):
    """One runtime for all these tests, since starting a worker costs more than most of them."""
    if not _shared:
        queue = f"shapes-{secrets.token_hex(6)}"
        _shared.append(AgentRuntime(task_queue=queue, drain_seconds=1, services={"db": Database()}))
    return _shared[0]
