"""Access to a runtime's internals, for Perdure's own CLI and gateway. None of it is public API.

It imports nothing when it loads, so that `perdure --help` stays quick.
"""

from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from perdure.sdk.client.connection import RuntimeConnection
    from perdure.sdk.client.runtime import AsyncAgentRuntime
    from perdure.sdk.client.sync import AgentRuntime

T = TypeVar("T")


def async_runtime(runtime: "AgentRuntime | AsyncAgentRuntime") -> "AsyncAgentRuntime":
    """The async runtime itself, or the one inside a blocking runtime, to be called only via `run_on`."""
    return getattr(runtime, "_inner", runtime)  # type: ignore[arg-type]


def connection_of(runtime: "AgentRuntime | AsyncAgentRuntime") -> "RuntimeConnection":
    """A runtime's connection, catalog and workers."""
    return async_runtime(runtime)._link


def run_on(runtime: "AgentRuntime", work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on a blocking runtime's event loop, and return its result."""
    return runtime._call(work)
