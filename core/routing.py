"""A router's question to its model, and the order in which it falls back."""

from perdure.core.definitions import AgentDef, RouterDef
from perdure.core.json_in_text import recorded_json_in
from perdure.core.model import RequestConfig
from perdure.core.runs import Route
from perdure.core.turns import as_peer


def routing_config(agent: AgentDef, instructions: str) -> RequestConfig:
    """The system prompt and output schema that ask a model to choose one of the agent's members."""
    members = "\n".join(f"- {peer.name}: {peer.description}" for peer in map(as_peer, agent.agents))
    system = (
        f"{instructions}\n\nChoose the one agent best suited to the user's latest request.\n{members}\n\n"
        'Reply with JSON only: {"agent": "<name>", "confidence": <0 to 1>, "reasoning": "<one sentence>"}'
    )
    schema = {
        "type": "object",
        "properties": {
            "agent": {"type": "string", "enum": [member.name for member in agent.agents]},
            "confidence": {"type": "number"},
            "reasoning": {"type": "string"},
        },
        "required": ["agent", "confidence", "reasoning"],
        "additionalProperties": False,
    }
    return RequestConfig(
        system=system.lstrip(),
        output_schema=schema,
        temperature=agent.temperature,
        max_tokens=agent.max_tokens,
        reasoning_effort=agent.reasoning_effort,
    )


def member_named(agent: AgentDef, name: object) -> str:
    """The member with this name, ignoring case, quotes and a full stop. Empty if there is none."""
    members = [member.name for member in agent.agents]
    if name in members:
        return str(name)
    tidy = str(name).strip(" \n\t\"'`*.").casefold()
    return next((member for member in members if member.casefold() == tidy), "")


def read_route(agent: AgentDef, text: str) -> Route:
    """Parse the model's choice, or raise `ValueError` with feedback. A bare name has no confidence."""
    if bare := member_named(agent, text):
        return Route(agent=bare, source="model")
    reply = recorded_json_in(text)
    if not isinstance(reply, dict):
        raise ValueError("the reply is not a JSON object")
    named = reply.get("agent", reply.get("agentId"))
    if not (member := member_named(agent, named)):
        raise ValueError(f"{str(named)[:100]!r} is not one of the agents")
    confidence = reply.get("confidence")
    if confidence is not None and not (type(confidence) in (int, float) and 0 <= confidence <= 1):
        raise ValueError("confidence must be a number from 0 to 1")
    reasoning = str(reply.get("reasoning") or "")
    return Route(agent=member, source="model", confidence=confidence, reasoning=reasoning[:1000])


def is_confident(router: RouterDef, route: Route) -> bool:
    return (route.confidence or 0.0) >= router.min_confidence


def fall_back(router: RouterDef, prompt: str, why: str) -> Route | None:
    """The member whose patterns match most (the earlier on a tie), else the fallback."""
    text = prompt.casefold()
    hits = {name: sum(p.casefold() in text for p in patterns) for name, patterns in router.patterns.items()}
    if any(hits.values()):
        return Route(agent=max(hits, key=hits.__getitem__), source="pattern", reasoning=why)
    return Route(agent=router.fallback, source="fallback", reasoning=why) if router.fallback else None
