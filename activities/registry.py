"""Which functions and models a worker may run, and for which runs.

A definition names a function by `name` and `origin`. That is enough for a plain function, but two
closures from one factory share both. So a call is matched, in this order, with:

1. the very object that its run was started with, if that happened in this process;
2. a function with the same `variant`, that is, the same code and captured values;
3. once no worker has claimed the call for a while, another version of the function. That is a
   deploy. The version must have been given for this very run, by its id or its idempotency key.
   Or else it must be served or have captured nothing, and hold nothing of another tenant's.
"""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from cachetools import LRUCache

from perdure.activities.tools.executor import ExecutionContext
from perdure.activities.tools.function import Function
from perdure.activities.tools.python.fingerprints import PLAIN
from perdure.core import names
from perdure.core.definitions import AgentDef, FunctionDef
from perdure.core.model import Model

Runnable = Function | Model
Key = tuple[str, str]

_VARIANTS_KEPT = 200


@dataclass(frozen=True)
class Compiled:
    """A definition, and the objects behind the functions that it names."""

    definition: AgentDef
    runnables: Mapping[Key, tuple[FunctionDef, Runnable]]

    def behind(self, function: FunctionDef) -> Runnable | None:
        """The object that a function's name and origin refer to, if this definition has it."""
        found = self.runnables.get((function.name, function.origin))
        return found[1] if found else None


class _Offer(NamedTuple):
    """A version of a function that may take over other versions' calls."""

    owner: str
    """The prefix of its agent's run ids."""
    function: FunctionDef
    runnable: Runnable
    askers: frozenset[str]
    """For a model: the names of the agents that call it."""


class Missing(Exception):
    """This worker must not run the call. The message says why, for the run's status."""


_bound: dict[str, tuple[Compiled, ExecutionContext]] = {}
"""By root run id. It spans the process, since any of its runtimes may be handed the call."""


class Registry:
    """The functions and models that one runtime's workers hold."""

    def __init__(self, execution: ExecutionContext) -> None:
        self.execution = execution
        self.resolvers: list[Callable[[FunctionDef], Function | None]] = []
        """Sources of functions that no agent here defines, such as a gateway's HTTP tools."""
        self.bound: set[str] = set()
        self._variants: dict[tuple[str, Key], dict[str, Runnable]] = {}
        self._served: dict[tuple[str, Key], dict[tuple[str, str, str], _Offer]] = {}
        """By task queue and function: the latest version of each agent and each tenant, oldest first."""
        self._standing_by: dict[str, Compiled] = {}
        self._adopted: LRUCache[str, None] = LRUCache(5_000)
        self._lock = threading.Lock()

    def add(self, compiled: Compiled, queue: str, *, served: bool) -> None:
        """Make an agent's functions available on a queue.

        If it is `served`, they may also take over runs that began with another version of them.
        """
        askers = _askers(compiled) if served else {}
        with self._lock:
            for key, (function, runnable) in compiled.runnables.items():
                former = [(function.name, origin) for origin in getattr(runnable, "formerly", ())]
                for place in ((function.task_queue or queue, each) for each in (key, *former)):
                    variants = self._variants.setdefault(place, {})
                    variants.pop(function.variant, None)
                    variants[function.variant] = runnable
                    if len(variants) > _VARIANTS_KEPT:
                        del variants[next(iter(variants))]
                    if served or (function.variant.startswith(PLAIN) and place not in self._served):
                        owner = names.run_id_for(compiled.definition.name, "")
                        whose = (owner, function.credentials, function.captured)
                        others = [each for each in self._served.get(place, {}).items() if each[0] != whose]
                        offer = _Offer(owner, function, runnable, frozenset(askers.get(key, ())))
                        self._served[place] = dict([*others, (whose, offer)])

    def bind(self, root_id: str, compiled: Compiled) -> bool:
        """Tie a run to the objects that it is started with. False if it has none, or is already bound."""
        if not compiled.runnables or root_id in _bound:
            return False
        _bound[root_id] = (compiled, self.execution)
        self.bound.add(root_id)
        return True

    def stand_by(self, root_id: str) -> None:
        """Demote the binding of a run that had already started.

        Its objects then take over only if no worker claims a call with the run's own version.
        """
        if bound := _bound.pop(root_id, None):
            self.offer(root_id, bound[0])

    def offer(self, root_id: str, compiled: Compiled) -> None:
        """Let these objects take over one run, whatever credentials it began with."""
        self._standing_by[root_id] = compiled

    def release(self, root_id: str) -> None:
        """Forget the objects that this registry holds for a run."""
        self._standing_by.pop(root_id, None)
        if root_id in self.bound:
            self.bound.discard(root_id)
            _bound.pop(root_id, None)

    def functions(self) -> list[Function]:
        """Every function that was added, once each."""
        with self._lock:
            every = [runnable for variants in self._variants.values() for runnable in variants.values()]
        return list({id(runnable): runnable for runnable in every if isinstance(runnable, Function)}.values())

    def find(
        self, function: FunctionDef, root_id: str, queue: str, *, unclaimed: bool, agent: str = ""
    ) -> tuple[Runnable, ExecutionContext]:
        """The object that runs a call, and its execution context, or raise `Missing`.

        `unclaimed` says that no worker has taken the call for a while, so another version may. `agent`
        names the agent that is calling a model.
        """
        if (bound := _bound.get(root_id)) and (own := bound[0].behind(function)):
            return own, bound[1]
        place = (queue, (function.name, function.origin))
        if exact := self._variants.get(place, {}).get(function.variant):
            return exact, self.execution
        spare = self._standing_by.get(root_id)
        if other := (spare and spare.behind(function)) or self._served_for(function, root_id, place, agent):
            if function.variant and root_id not in self._adopted:
                if not unclaimed:
                    raise Missing(
                        f"Waiting for the worker that has this run's own version of {function.name!r}."
                    )
                self._adopted[root_id] = None
            return other, self.execution
        for resolve in self.resolvers:
            if built := resolve(function):
                return built, self.execution
        raise Missing(self._why_not(function, queue))

    def _served_for(
        self, function: FunctionDef, root_id: str, place: tuple[str, Key], agent: str
    ) -> Runnable | None:
        """The version that the run's own agent holds, else the one on which all served agents agree."""
        every = self._served.get(place, {}).values()
        offers = {offer.owner: offer for offer in every if function.accepts(offer.function)}
        if every and not offers:
            raise Missing(
                f"This worker's {function.name!r} holds other credentials or values than those the run "
                "began with, so it may be another tenant's. Serve that one, or give the run its agent with "
                "runtime.handle(run_id, agent). To rotate keys freely, make them functions of the context."
            )
        if own := max((owner for owner in offers if root_id.startswith(owner)), key=len, default=None):
            return offers[own].runnable
        # Agents share tools. All models of one name look alike, so one goes only to the agent that has it.
        shared = (
            each for each in offers.values() if isinstance(each.runnable, Function) or agent in each.askers
        )
        versions = {offer.function.variant: offer.runnable for offer in shared}
        if len(versions) > 1:
            raise Missing(
                f"Several agents on task queue {place[0]!r} have their own {place[1][0]!r}, and this run is "
                "of none of them. Serve its agent too, or give each agent its own queue."
            )
        return next(iter(versions.values()), None)

    def _why_not(self, function: FunctionDef, queue: str) -> str:
        start = (
            f"No worker on task queue {queue!r} has {function.name!r} from {function.origin or 'anywhere'}"
        )
        with self._lock:
            origins = [
                origin for (at, (name, origin)) in self._variants if (at, name) == (queue, function.name)
            ]
        if function.origin in origins:
            return (
                f"{start} with the values that it captured when the run began. To let this worker's version "
                "take over, pass the agent to runtime.register() or runtime.serve()."
            )
        if origins:
            return (
                f'{start}; one has it from {origins[0]}. If it moved, add formerly="{function.origin}" to it.'
            )
        return f"{start}. Start a worker that serves it."


def _askers(compiled: Compiled) -> dict[Key, set[str]]:
    """For each model object in a definition, the names of the agents that call it."""
    found: dict[Key, set[str]] = {}
    for agent in compiled.definition.walk():
        others = (agent.router and agent.router.model, *(rail.model for rail in agent.guardrails))
        for model in (*agent.models, *others):
            if model and model.function:
                found.setdefault((model.function.name, model.function.origin), set()).add(agent.name)
    return found
