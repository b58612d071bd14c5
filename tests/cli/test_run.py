"""`perdure run` and `perdure chat`, with no terminal."""

import json

import pytest

from perdure.testing import calls, fails, scripted
from support.processes import eventually

pytestmark = pytest.mark.usefixtures("perdure_env")

HEAD = "from perdure import *\nfrom perdure.testing import *\n"
ECHO = (
    HEAD
    + 'echo = Agent("NAME", scripted(lambda r: "|".join(m.content for m in r.messages if m.role == "user")))'
)
NOISY = (
    HEAD
    + """
print("importing")
def look(context: ToolContext) -> str:
    "Look."
    print("looking")
    return f"{context.context} {dict(context.services)}"
services = {"db": "main"}
agent = Agent("NAME", scripted(calls("look"), lambda r: r.messages[-1].content), tools=[look])
"""
)


def test_a_pipe_gets_only_the_answer_whatever_the_users_code_prints(cli, write):
    write("app.py", NOISY)
    result = cli("run", "app.py", "Hello", "-c", "tenant=007", "--services", "app:services")
    assert result.stdout == "{'tenant': '007'} {'db': 'main'}\n"
    for part in ("importing", "looking", "calls look({})", "completed, 30 tokens"):
        assert part in result.stderr
    assert result.stderr.count("importing") == 1
    assert "\x1b" not in result.output


def test_json_is_the_whole_result_and_events_are_a_line_each(cli, write):
    write("app.py", NOISY)
    result = json.loads(cli("run", "app", "Hello", "--json").stdout)
    assert (result["status"], result["output"], result["tool_calls"][0]["name"]) == (
        "COMPLETED",
        "{} {}",
        "look",
    )
    events = [json.loads(line) for line in cli("run", "app", "Hello", "--events").stdout.splitlines()]
    assert "".join(event["content"] for event in events if event["type"] == "text_delta") == "{} {}"
    assert (events[-1]["type"], events[-1]["usage"]["total_tokens"]) == ("done", 30)


def test_the_prompt_is_words_or_standard_input_or_messages(cli, write):
    write("app.py", ECHO)
    write("messages.json", '[{"role": "user", "content": "a"}, {"role": "user", "content": "b"}]')
    assert cli("run", "app.py", "two", "words", "-q").output == "two words\n"
    assert cli("run", "app.py", input="piped é\n").stdout == "piped é\n"
    assert (
        cli("run", "app.py", "-", input="from PowerShell\r\n".encode("utf-16")).stdout == "from PowerShell\n"
    )
    assert cli("run", "app.py", "--input", "@messages.json").stdout == "a|b\n"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "is empty"),
        (["hi", "--input", "1"], "not both"),
        (["--input", "{order: 1}"], "--input cannot be read as JSON"),
        (["hi", "-c", "tenant"], "--context takes KEY=VALUE"),
        (["hi", "--attach", "none.png"], "none.png"),
        (["hi", "--max-cost", "-1"], "--max-cost"),
    ],
)
def test_a_wrong_request_starts_nothing(cli, write, name, args, message):
    write("app.py", ECHO)
    assert message in cli("run", "app.py", *args, code=2).stderr
    assert cli("runs", "--agent", name, "--json").stdout == "[]\n"


def test_a_failed_run_exits_with_1_and_says_why(cli, write, model_server):
    model_server.script = scripted(fails(401, message="No such key."))
    write("agent.yaml", "name: NAME\nmodel: openai/gpt-4o")
    result = cli("run", "agent.yaml", "Hello", code=1)
    assert result.stdout == ""
    assert "No such key." in result.stderr
    assert "failed (authentication)" in result.stderr


def test_a_missing_key_is_one_line_and_exit_code_3(cli, write):
    write("agent.yaml", "name: NAME\nmodel: openai/gpt-4o")
    (line,) = cli("run", "agent.yaml", "Hello", code=3).output.splitlines()
    assert "OPENAI_API_KEY" in line


def test_a_budget_stops_the_run(cli, write):
    write("app.py", NOISY)
    result = cli("run", "app.py", "Hello", "--max-tokens", 5, "--json", code=1)
    assert json.loads(result.stdout)["stop_reason"] == "token_budget"


def test_one_idempotency_key_gives_one_run(cli, write):
    write("app.py", ECHO)
    first, second = (cli("run", "app.py", text, "--idempotency-key", "k").stdout for text in ("one", "two"))
    assert first == second == "one\n"


def test_a_detached_run_prints_its_id_and_says_that_no_worker_is_up(cli, write, name):
    write("app.py", ECHO)
    result = cli("run", "app.py", "Hello", "--detach")
    assert result.stdout.startswith(f"{name}-")
    assert "waits for `perdure worker`" in result.stderr
    assert "Status: running" in cli("show", result.stdout.strip()).stdout
    cli("cancel", result.stdout.strip())


def test_a_chat_remembers_and_can_be_resumed(cli, write):
    write("app.py", ECHO)
    first = cli("chat", "app.py", input="one\n\ntwo\n/exit\nunread\n")
    assert first.stdout == "one\none|two\n"
    session = first.stderr.split("--session ")[1].split()[0]
    assert cli("chat", "app.py", "--session", session, input="three\n").stdout == "one|two|three\n"
    assert cli("run", "app.py", "four", "--session", session).stdout == "one|two|three|four\n"


def test_an_agent_file_takes_tools_from_a_module(cli, write, model_server):
    model_server.script = scripted(calls("double", n=21), lambda request: request.messages[-1].content)
    write("maths.py", HEAD + '@tool\ndef double(n: int) -> int:\n    "Double."\n    return 2 * n')
    write("agent.yaml", "name: NAME\nmodel: openai/gpt-4o\ntools: [double]")
    assert cli("run", "agent.yaml", "Go", "--tools", "maths.py").stdout == "42\n"
    missing = cli("run", "agent.yaml", "Go", code=2).stderr
    assert "agent.yaml" in missing
    assert "`tools` names 'double'" in missing


@pytest.mark.parametrize("work", ["run(echo, 'Refund A7')", "serve(echo)"])
def test_importing_a_script_never_does_the_scripts_own_work(cli, write, name, work):
    write("app.py", f"{ECHO}\nwith AgentRuntime() as runtime:\n    runtime.{work}")
    assert "app.py, line 5: This s" in cli("plan", "app.py", code=2).stderr
    assert cli("runs", "--agent", name, "--json").stdout == "[]\n"


def test_a_runs_problems_are_printed_and_listed(cli, write, name, perdure_env):
    write(
        "app.py",
        """
        from perdure import Agent, tool
        from perdure.testing import calls, scripted

        send = tool(lambda: "Sent.", name="send", max_calls=1)
        agent = Agent("NAME", scripted(calls("send") + calls("send"), "Done."), tools=[send])
        """,
    )
    told = f"Problem: {name}: A call was refused: send may be called at most 1 times"

    assert told in " ".join(cli("run", "app.py", "Go", "--quiet").stderr.split())
    eventually(lambda: "completed with problems" in cli("runs").stdout)
    assert told in " ".join(cli("show").stdout.split())


def test_a_huge_integer_is_printed_and_is_a_string_of_digits_in_json(cli, write):
    model = 'scripted(calls("power"), "Done.")'
    write("app.py", f'{HEAD}agent = Agent("NAME", {model}, tools=[tool(lambda: 10**5000, name="power")])')
    result, digits = json.loads(cli("run", "app", "Go", "--json").stdout), "1" + "0" * 5000
    assert result["tool_calls"][0]["result"] == digits
    assert digits[:40] in cli("show", result["workflow_id"]).output
    assert digits in cli("show", result["workflow_id"], "--json").stdout
