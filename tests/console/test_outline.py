import re

import pytest

from perdure import Agent, Pipeline, Step, agent_tool, ask_person, tool
from perdure.core.definitions import AgentDef
from perdure.core.diagram import mermaid, outline


@tool(approval_required=True)
def refund(order_id: str) -> str:
    """Pay an order back."""
    return order_id


def member(name, **fields):
    return Agent(name, "openai/gpt-4o", **fields)


def links(agent):
    picture = outline(agent.compile().definition)
    labels = {node.id: node.label for node in picture.nodes}
    return {(labels[edge.source], edge.kind, edge.label, labels[edge.target]) for edge in picture.edges}


def test_a_team_is_drawn_with_its_members_tools_and_gates():
    billing = member("billing", tools=[refund, ask_person(), agent_tool(member("audit"))])
    desk = member("desk", agents=[billing])

    assert mermaid(outline(desk.compile().definition)).splitlines() == [
        "flowchart LR",
        '    n0["desk<br/>handoff · openai/gpt-4o"]',
        '    n1["billing<br/>openai/gpt-4o"]',
        '    n2(["refund<br/>once<br/>needs approval"])',
        '    n3[/"ask_person<br/>asks a person"/]',
        '    n4["audit<br/>openai/gpt-4o"]',
        "    n1 --> n2",
        "    n1 --> n3",
        '    n1 -->|"as a tool"| n4',
        "    n0 --> n1",
    ]


def test_stages_are_numbered_in_their_order():
    def load(request):
        return request

    assert links(member("a") >> member("b")) == {("a_b", "holds", "1", "a"), ("a_b", "holds", "2", "b")}
    assert links(Pipeline("line", steps=[Step(load), member("b")])) == {
        ("line", "holds", "1", "load"),
        ("line", "holds", "2", "b"),
    }


def test_allowed_transitions_link_the_members():
    team = member("t", agents=[member("a"), member("b")], strategy="swarm", allowed_transitions={"a": ["b"]})
    assert ("a", "passes", "", "b") in links(team)


@pytest.mark.parametrize(
    "name",
    ['x"] --> y["', "<img src=x>", "`**b**`", "_i_", "a\nclick n0 call f()", "%%{init}%%", "#35;", "\u202e"],
)
def test_a_name_cannot_act_as_mermaid_syntax(name):
    _, line = mermaid(outline(AgentDef(name=name))).splitlines()
    label = re.fullmatch(r' {4}n0\["(.*)"\]', line)[1]

    assert re.fullmatch(r"([A-Za-z0-9 ,.\-]|#\d+;)*", label)
    assert re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label) == name.replace("\u202e", "\\u202e")
