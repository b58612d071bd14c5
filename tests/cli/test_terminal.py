"""Commands on a real terminal."""

import re

from perdure.cli.loader import load_target
from support.processes import pending


def run_id_on(screen):
    return re.search(r"Run (\S+)", screen.text)[1]


def test_an_approval_is_asked_and_nothing_typed_earlier_answers_it(terminal, shop, ledger):
    screen = terminal("run", "shop.py", "Refund 007")
    screen.type("y\n")
    screen.expect("cents = 500")
    screen.expect("Approve? [y/n]")
    screen.type("\n")
    screen.expect("Approve? [y/n]")
    screen.type("n\n")
    screen.expect("Why not?")
    screen.type("Too late.\n")
    assert screen.wait() == 0
    assert re.search(r"Result: .*Too late\.\nRun \S+ completed", screen.text)
    assert ledger.entries == []


def test_the_question_goes_away_when_someone_else_decides(terminal, shop, ledger, cli):
    screen = terminal("run", "shop.py", "Refund 007")
    screen.expect("Approve? [y/n]")
    cli("approve", run_id_on(screen), "--by", "ana")
    assert screen.wait() == 0
    assert "pay approved by ana" in screen.text
    assert ledger.entries == [["007", 500]]


def test_text_streams_as_plain_text_and_ctrl_c_cancels_the_run(terminal, write, runtime):
    write(
        "app.py",
        r"""
        from perdure import Agent
        from perdure.testing import says, scripted
        text = "\x1b]0;title\x07\x1b[2J [bold]so far[/] :smile: and more words follow"
        agent = Agent("NAME", scripted(says(text).stall_after(6)))
        """,
    )
    screen = terminal("run", "app.py", "Hello")
    screen.expect(r"\x1b]0;title\x07\x1b[2J [bold]so far[/] :smile:")
    screen.expect("is thinking")
    screen.type("\x03")
    assert screen.wait() == 130
    assert runtime.handle(run_id_on(screen)).get_status().status == "CANCELLED"
    assert not re.search(r"[\x07\x1b]|Traceback", screen.text)
    assert screen.raw.rindex("\x1b[?25h") > screen.raw.rindex("\x1b[?25l"), "The cursor is still hidden."


def test_in_a_chat_ctrl_c_cancels_one_reply_and_ctrl_d_leaves(terminal, write):
    write(
        "app.py",
        """
        from perdure import Agent
        from perdure.testing import scripted, stalls
        def reply(request):
            said = request.messages[-1].content
            return stalls() if said == "hang" else f"{request.messages[0].content}+{said}"
        agent = Agent("NAME", scripted(reply))
        """,
    )
    screen = terminal("chat", "app.py")
    for keys, shown in (("one\n", "one+one"), ("hang\n", "is thinking")):
        screen.expect("> ")
        screen.type(keys)
        screen.expect(shown)
    screen.type("\x03")
    screen.expect("> ")
    screen.type("two\n")
    screen.expect("one+two")
    screen.expect("> ")
    screen.type("\x04")
    assert screen.wait() == 0


def test_approving_by_a_runs_id_shows_the_call_first(terminal, runtime, shop, ledger):
    handle = runtime.start(load_target("shop.py"), "Refund 007")
    asked = pending(handle)
    screen = terminal("approve", handle.workflow_id, "--set", "cents=9")
    screen.expect("cents = 9")
    screen.expect("[y/n]")
    screen.type("no\n")
    assert screen.wait() == 5
    assert (pending(handle), ledger.entries) == (asked, [])
    handle.cancel()
