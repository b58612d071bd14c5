"""Agents in your own Temporal code. A workflow's module may import this as it is, in the sandbox too."""

from importlib import import_module
from typing import TYPE_CHECKING

from perdure.sdk.temporal.run_agent import AgentResult, run_agent

if TYPE_CHECKING:
    from perdure.sdk.temporal.plugin import PerdurePlugin, encryption_codec

__all__ = ["AgentResult", "PerdurePlugin", "encryption_codec", "run_agent"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'perdure.temporal' has no attribute {name!r}")
        return getattr(import_module("perdure.sdk.temporal.plugin"), name)
