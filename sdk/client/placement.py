"""Where an agent's runs go, and which versions of its functions may work on them."""

from collections.abc import Mapping
from dataclasses import dataclass

from perdure.activities.registry import Compiled
from perdure.core.definitions import AgentDef, FunctionDef, with_functions, without
from perdure.sdk.client.claims import Scoped


@dataclass(frozen=True)
class Placement:
    """A compiled agent, and the task queue that its runs go to."""

    compiled: Compiled
    queue: str
    is_local: bool
    """Whether this runtime's own worker serves the runs."""
    scoped: Scoped | None = None
    is_served: bool = False
    """Whether this is the agent that is served under its name, and not one made for a single caller."""

    @property
    def definition(self) -> AgentDef:
        return self.compiled.definition

    @property
    def app(self) -> str:
        return self.scoped.app if self.scoped else ""

    @property
    def scoped_name(self) -> str:
        """The agent's name as its application uses it in Temporal."""
        return self.scoped.name if self.scoped else self.definition.name

    def definition_for(self, tenant: str) -> AgentDef:
        """The definition to start a run with. The fingerprints left in it limit who may take the run over.

        A run of the served agent, for no tenant, follows that agent wherever it goes. Any other stays with
        its credentials, and a tenant's run of an agent made for it stays with the captured values too.
        """
        dropped = {
            "variant": not self.is_local,
            "credentials": self.is_served and not tenant,
            "captured": self.is_served or not (tenant and self.is_local),
        }
        fields = [name for name, is_dropped in dropped.items() if is_dropped]
        held = (
            getattr(function, name) for function, _ in self.compiled.runnables.values() for name in fields
        )
        return without(self.definition, *fields) if not self.is_local or any(held) else self.definition


def on_queues(compiled: Compiled, queues: Mapping[str, str]) -> Compiled:
    """The agent with its functions' own task queues renamed."""

    def move(function: FunctionDef) -> FunctionDef:
        return function.replace(task_queue=queues.get(function.task_queue, function.task_queue))

    if all(old == new for old, new in queues.items()):
        return compiled
    runnables = {key: (move(function), real) for key, (function, real) in compiled.runnables.items()}
    return Compiled(with_functions(compiled.definition, move), runnables)
