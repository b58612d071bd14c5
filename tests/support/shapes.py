"""Every shape that can hold another agent, around a given member. Each passes the member's answer on."""

import json

from perdure import Agent, Pipeline, Step
from perdure.testing import calls, says, scripted


def last(request):
    """The text of the latest message."""
    return request.messages[-1].content


def echo(request):
    return says(last(request))


def step(kind, **fields):
    """One reply in the step protocol."""
    return json.dumps({"step": kind, **fields})


def route(agent, confidence=0.9, reasoning="It fits."):
    """A router model's reply."""
    return json.dumps({"agent": agent, "confidence": confidence, "reasoning": reasoning})


def speaker(name, *turns, **settings):
    """An agent that plays these turns. Without any, it says its name."""
    return Agent(name, scripted(*(turns or [f"I am {name}."])), **settings)


def unchanged(value):
    return value


def around(shape, member, name=None, script=scripted):
    name, inner = name or shape, member.name

    def team(*turns, **settings):
        model = script(*turns) if turns else None
        return Agent(name, model, agents=[member], strategy=shape, **settings)

    match shape:
        case "handoff":
            return team(calls(f"transfer_to_{inner}"), echo)
        case "sequential" | "parallel":
            return team()
        case "router":
            return team(route(inner))
        case "supervisor":
            return team(lambda request: calls("create_task", agent=inner, prompt=last(request)), echo)
        case "swarm":
            return team(calls(f"transfer_to_{inner}"), synthesize=False)
        case "round_robin" | "random" | "manual":
            return team(max_turns=1)
        case "pipeline":
            return Pipeline(name, steps=[member, Step(unchanged)])
        case "agent_tool":
            return Agent(
                name, script(lambda request: calls(inner, request=last(request)), echo), tools=[member]
            )
        case "steps":
            model = script(
                lambda request: step("TOOL_REQUEST", functionName=inner, input=last(request)),
                lambda request: step("OUTPUT", text=last(request)),
            )
            return Agent(name, model, tools=[member], protocol="steps")
    raise ValueError(shape)


HOLDERS = (
    *("handoff", "sequential", "parallel", "router", "supervisor", "swarm"),
    *("round_robin", "random", "manual", "pipeline", "agent_tool", "steps"),
)


def chaired(handle, until=None):
    """A run's events, with the first option chosen whenever it asks who speaks. It ends at `until`."""
    seen = []
    events = handle.events()
    for event in events:
        seen.append(event)
        if event.approval and event.approval.kind == "speaker":
            handle.answer(event.approval.options[0], event.approval.id)
        elif until and until(event):
            events.close()
            break
    return seen
