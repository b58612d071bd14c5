"""Finding agents from what is typed on a command line."""

import sys

import pytest

from perdure import DefinitionError
from perdure.cli.loader import load_agents, load_target

TEAM = """
from perdure import Agent, Pipeline, agent_tool
M = "openai/gpt-4o"
billing, sales, judge, writer = (Agent(name, M) for name in ("billing", "sales", "judge", "writer"))
front = Agent("desk", M, agents=[billing], tools=[agent_tool(sales), Pipeline("line", steps=[judge, writer])])
_private = Agent("private", M)
pair = [billing, sales]
def make():
    return Agent("made", M)
"""


@pytest.mark.parametrize(
    ("target", "found"),
    [
        ("team", "desk"),
        ("team.py", "desk"),
        ("./team.py:front", "desk"),
        ("team:desk", "desk"),
        ("team:billing", "billing"),
        ("team:line", "line"),
        ("team:_private", "private"),
        ("team:make", "made"),
    ],
)
def test_a_target_is_the_named_agent_or_the_only_root(write, target, found):
    write("team.py", TEAM)
    assert load_target(target).name == found


def test_a_worker_serves_every_public_agent_once(write):
    write("team.py", TEAM)
    names = [agent.name for agent in load_agents(["team.py", "team:pair"])]
    assert names == ["billing", "sales", "judge", "writer", "desk"]


@pytest.mark.parametrize("target", ["shop/agents.py", "shop.agents", "shop", "shop/"])
def test_a_file_in_a_package_can_use_relative_imports(write, target):
    write("shop/__init__.py", "from .agents import agent")
    write("shop/names.py", "name = 'clerk'")
    write("shop/agents.py", "from perdure import Agent\nfrom .names import name\nagent = Agent(name)")
    assert load_target(target).name == "clerk"


def test_a_script_finds_its_neighbours_and_is_not_run_as_main(write):
    write("my agents/helper.py", "name = 'clerk'")
    source = "import sys, helper\nfrom perdure import Agent\nagent = Agent(helper.name)\n"
    write("my agents/my-app.v2.py", source + "assert __name__ != '__main__' and not sys.argv[1:]")
    assert load_target("my agents/my-app.v2.py").name == "clerk"


def test_a_file_named_like_a_loaded_module_replaces_nothing(write):
    write(
        "json.py",
        "from perdure import Agent\ndef f() -> str:\n    'F.'\nagent = Agent('a', 'openai/x', tools=[f])",
    )
    before = sys.modules["json"]
    assert load_target("json").compile().definition.tools[0].function.origin == "json:f"
    assert sys.modules["json"] is before


@pytest.mark.parametrize("served", ["email", "calendar", "Front desk", "v1.2"])
def test_any_other_name_is_a_served_agents(served):
    assert load_target(served) == served


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("", "none.py", "There is no Python file none.py"),
        ("", "none", "There is no module 'none'"),
        ("", "app.none", "There is no module 'app.none'"),
        ("", "app.py", "app.py has no Agent"),
        (TEAM, "app:nope", "app has no 'nope'. Its agents are: billing,"),
        (TEAM, "app:M", "app:M is not an agent"),
        (
            "\nimport absent_module",
            "app",
            "app.py, line 2: ModuleNotFoundError: No module named 'absent_module'",
        ),
        ("def (", "app.py", "SyntaxError: invalid syntax (app.py, line 1)"),
        (
            "from perdure import *\nAgent('a', strategy='x')",
            "app.py",
            "app.py, line 2: Agent 'a': `strategy`",
        ),
        ("raise SystemExit(0)", "app.py", "exited while it was imported"),
        ("from perdure import *\na, b = Agent('x'), Agent('x')", "app", "two different agents are named 'x'"),
    ],
)
def test_a_wrong_target_is_one_line_with_no_traceback(cli, write, source, target, message):
    write("app.py", source)
    (line,) = cli("worker", target, code=2).output.splitlines()
    assert message in line


def test_several_roots_must_be_told_apart(write):
    write("app.py", "from perdure import Agent\na, b = Agent('one'), Agent('two')")
    with pytest.raises(DefinitionError, match=r"Name one: app\.py:one, app\.py:two"):
        load_target("app.py")


def test_debug_gives_the_traceback(cli, write):
    write("app.py", "1 / 0")
    with pytest.raises(DefinitionError) as raised:
        cli("--debug", "plan", "app.py")
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
