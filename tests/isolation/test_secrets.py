"""Secrets are masked wherever a tool could leak them, and masking damages no data."""

import json
import os
import string
from itertools import count

import httpx2
import pytest
from hypothesis import given, settings, strategies as st

from perdure import Agent, AgentRuntime, Endpoint, Pipeline, Step, ToolContext, tool
from perdure.activities import redaction
from perdure.testing import calls, scripted
from support.web import reply

KEY, TOKEN = "sk-unused-7f3a9c1e55", "Zq81xkT0pLmn44Rd9vHw"


def outcome(runtime, function):
    """A tool's result, and all that its run recorded."""
    handle = runtime.start(
        Agent("desk", scripted(calls("act"), "Done."), tools=[tool(function, name="act")]), "Go"
    )
    result = handle.wait().tool_calls[0].result
    return result, repr([e.SerializeToString() for h in handle.history().histories for e in h.events])


@pytest.mark.parametrize(
    "name", ["GROQ_API_KEY", "DB_PASS", "PGPASSWORD", "MYSQL_PWD", "SECRET_KEY_BASE", "GH_PAT"]
)
@pytest.mark.parametrize("value", [KEY, "swordfish"])
def test_a_variable_named_like_a_secret_is_masked_in_a_dump_and_in_an_error(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    for text in (f"{name}={value}", json.dumps({name: value}), json.dumps({"error": f"{value} was refused"})):
        assert redaction.scrub_result(text) == text.replace(value, "[secret]")


@pytest.mark.parametrize(
    "value",
    [
        "AccountName=shop;AccountKey={};Suffix=example.net",
        "https://{}@errors.example.com/7",
        "https://hooks.example.com/services/T1/B2/{}",
        '{{"client_id": "7", "client_secret": "{}"}}',
    ],
)
def test_a_key_inside_any_variable_is_masked_by_itself(monkeypatch, value):
    monkeypatch.setenv("SERVICE", value.format(TOKEN))
    assert redaction.scrub(f"Used {TOKEN}.") == "Used [secret]."


def test_a_secret_number_is_masked_whole_and_the_result_stays_json(runtime):
    def sign_in(context: ToolContext):
        return {"pin": int(context.secret("4711")), "order": "A47110", "cents": 147115}

    assert outcome(runtime, sign_in)[0] == {"pin": "[secret]", "order": "A47110", "cents": 147115}


def test_a_tool_that_prints_the_environment_records_no_key(runtime, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", KEY)
    monkeypatch.setenv("DATABASE_URL", f"postgres://app:{TOKEN}@db/shop")
    result, recorded = outcome(runtime, lambda: dict(os.environ))

    assert (result["GROQ_API_KEY"], result["DATABASE_URL"]) == ("[secret]", "postgres://app:[secret]@db/shop")
    assert result["PATH"] == os.environ["PATH"] and KEY not in recorded and TOKEN not in recorded


@pytest.mark.parametrize(
    "path", [f"/v1?page=2&access_token={TOKEN[:12]}", f"/bot{TOKEN}/send"], ids=["query", "path"]
)
@pytest.mark.parametrize("report", [None, str, lambda error: {"error": str(error)}])
def test_a_token_in_an_exceptions_url_is_masked_however_it_is_reported(runtime, site, caplog, path, report):
    site.routes[path.partition("?")[0]] = reply(status=401)

    def fetch():
        try:
            httpx2.get(site.url + path, trust_env=False).raise_for_status()
        except httpx2.HTTPError as error:
            if not report:
                raise
            return report(error)

    result, recorded = outcome(runtime, fetch)

    assert "401" in str(result) and "[secret]" in str(result)
    assert TOKEN[:12] not in recorded + caplog.text


def test_a_declared_secret_is_masked_in_its_run_whatever_it_looks_like(runtime):
    def sign_in(context: ToolContext):
        return f"Said {context.secret('open sesame')}."

    assert outcome(runtime, sign_in)[0] == "Said [secret]."
    assert outcome(runtime, lambda: "A tale of open sesame.")[0] == "A tale of open sesame."


@pytest.mark.parametrize(
    "text",
    [
        "See lm-studio/models, or ask postgres about the swordfish.",
        f"Download https://files.example.com/a.pdf?X-Amz-Signature={TOKEN}",
        json.dumps({"error": None, "next": f"https://api.example.com/items?pageToken={TOKEN}"}),
        json.dumps({"title": "TypeError in checkout", "url": f"https://bugs.example.com/{TOKEN}"}),
        "Error: no page at https://example.com/annual-report-2026-final/6f1c2a9e-77b0-4c1d-9d55-0a1b2c3d4e5f",
        f"Error in checkout, see https://git.example.com/commit/{TOKEN}",
        f"Failed payments: 2. Report at https://example.com/r?key={TOKEN}",
        '{"path":"reports/2027/q1.csv","order":9912345678001,"day":12345678}',
        "Sorted by created_at_2026, with at most 10000000 tokens.",
    ],
    ids=count(),  # Pytest puts a test's id in the environment, where a token would count as a secret.
)
def test_ordinary_data_is_left_alone(monkeypatch, text):
    Endpoint("openai/local", api_key="lm-studio")
    variables = {"DB_PASS": "swordfish", "PGPASSWORD": "postgres", "SORT_KEY": "created_at_2026"}
    variables |= {"MAX_TOKENS": "10000000", "S3_KEY": "reports/2027/q1.csv", "ADMIN_PASSWORD": "12345678"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert redaction.scrub_result(text) == text


@settings(derandomize=True, max_examples=100, database=None)
@given(st.text(string.printable.strip() + "é", min_size=8, max_size=30), st.text(max_size=20))
def test_a_secret_is_masked_as_text_and_as_json(ending, around):
    redaction.current_root.set("property")
    redaction.declare(secret := f"k9{ending}", "property")
    for text in (around + secret, json.dumps([around, secret]), json.dumps(secret, ensure_ascii=False)):
        assert "[secret]" in redaction.scrub(text) and secret not in redaction.scrub(text)
    redaction.current_root.set("")


def test_a_mask_is_never_written_back_as_content(perdure_env, monkeypatch):
    """The mask crosses a sub-agent's end, a continue-as-new and the conversation's next run."""
    monkeypatch.setenv("SHOP_KEY", KEY)
    written = []

    @tool
    def write(text: str) -> None:
        written.append(text)

    reader = Agent(
        "reader", scripted(calls("read"), "Read."), tools=[tool(lambda: f"key={KEY}", name="read")]
    )
    saving = calls("write", text="key=[secret]")
    editor = Agent(
        "editor", scripted(calls("reader", request="Go"), saving, "No.", saving, "No."), tools=[reader, write]
    )
    with AgentRuntime(history_events=10) as runtime:
        for _ in range(2):
            refused = runtime.run(editor, "Edit", session_id="s").tool_calls[-1]
            assert not refused.ran and "Leave that part out" in refused.result
        assert written == []
        runtime.run(Agent("typist", scripted(saving, "Done."), tools=[write]), "Type it")
    assert written == ["key=[secret]"], "Where nothing was masked, it is only text."


def test_no_step_or_rollback_is_given_a_mask_in_place_of_its_input(runtime, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", KEY)
    given = []
    read = Step(lambda _: KEY, rollback=lambda text: given.append(text))
    result = runtime.run(Pipeline("copy", steps=[read, lambda text: given.append(text)]), "Go")

    assert result.stop_reason == "step_failed" and "holds [secret]" in result.error and given == []
    assert [step.status for step in result.step_results] == ["rollback_failed", "failed"]
