"""The durable agent in a module of its own, so that Temporal's sandbox does not rebuild it for each run."""

from pydantic_ai.durable_exec.temporal import TemporalDurability
from pydantic_clerk import clerk

agent = clerk(TemporalDurability())
