import json
import runpy
import socket
import threading

import pytest
import uvicorn

from actors.errors import InputError
from tests.environments import functions
from tests.environments.playing import HERE, RECIPES, Script, call, counted, played, run, until

FILE = f"{HERE}/functions.py"


def test_functions_are_tools_and_a_bad_call_is_the_observation(tmp_path):
    (gate := tmp_path / "gate").mkdir()
    bad = [
        (call(("divide", {"a": 1, "b": 0})), "tool", "Error: ZeroDivisionError"),
        (call(("divide", {})), "tool", "Error: a: Missing required argument"),
        (call(("divide", {"a": "x"})), "tool", "Error: a: Input should be a valid integer"),
        (call(("divide", [1])), "tool", "Error: the arguments need to be a JSON object"),
        (call(("rm", {})), "tool", "Error: there is no tool 'rm'. The tools are divide, meet,"),
        (call(malformed="no JSON"), "user", "Error: a tool call could not be read: no JSON"),
    ]

    async def test(table):
        meetings = [("meet", {"folder": str(gate), "name": n, "count": 2}) for n in "ab"]
        policy = Script(call(*meetings), call(("divide", {"a": 7, "b": "2"})), "3")
        ended = await table.play(policy)
        assert policy.asks[0].tools[0]["function"]["parameters"] == {
            "type": "object",
            "properties": {
                "a": {"type": "integer", "description": "The dividend."},
                "b": {"type": "integer", "description": "The divisor."},
            },
            "required": ["a"],
        }
        assert policy.asks[1].observed == [
            {"role": "tool", "name": "meet", "content": "a", "tool_call_id": "id0"},
            {"role": "tool", "name": "meet", "content": "b", "tool_call_id": "id1"},
        ]
        assert policy.observed[2:] == ['{"quotient": 3}']
        assert (ended.rewards, ended.ending, counted(ended)) == ({}, "done", {"tool_calls": 3})

        for answer, role, text in bad:
            ended = await table.play(policy := Script(answer, "Sorry."))
            ((message,),) = [ask.observed for ask in policy.asks[1:]]
            assert (message["role"], message["content"][: len(text)]) == (role, text)
            assert (ended.error, counted(ended)) == (None, {"tool_calls": 1, "bad_calls": 1})
        assert len(table.warnings) == 1

        ended = await table.play(policy := Script(call(("divide", {"a": 1}))))
        assert (len(policy.asks), ended.ending) == (4, "max_turns")

        hung = table.play(policy := Script(call(("misbehave", {"how": "hang"})), "Oh."))
        dead = await table.play(Script(call(("misbehave", {"how": "exit"}))))
        assert (dead.error, counted(dead)) == ("its process exited with status 3", {"retries": 2})
        assert counted(await hung) == {"tool_calls": 1, "bad_calls": 1, "timeouts": 1}
        assert policy.observed == ["Error: misbehave was stopped after 1.5 s"]

    names = [f"{FILE}:{name}" for name in ("divide", "meet", "misbehave")]
    run(tmp_path, test, kind="tools", functions=names, max_turns=4, deadline=1.5)


def test_every_bad_tool_is_named_and_a_dead_command_shows_its_stderr(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    (server := tmp_path / "server.py").write_text(
        "import os, sys\nprint('x' * 99999, file=sys.stderr)\nsys.exit('bad ' + os.environ['KEY'])"
    )
    names = [f"{FILE}:{name}" for name in ("undocumented", "divide", "variable")]
    settings = {"functions": names, "mcp_command": ["python", str(server)], "mcp_env": ["KEY"]}
    with pytest.raises(InputError) as raised:
        played(tmp_path, kind="tools", **settings)
    _, of_functions, of_server = str(raised.value).splitlines()
    assert of_functions.startswith(
        "- environment.functions: undocumented cannot be a tool: it has no docstring. "
        "variable cannot be a tool: it has no docstring. A tool needs"
    )
    assert f"`python {server}`" in of_server
    assert of_server.endswith("xx bad ...'")


def test_an_mcp_servers_tools_are_called_and_its_crash_has_one_culprit(tmp_path, monkeypatch):
    monkeypatch.setenv("GIVEN", "yes")
    monkeypatch.setenv("WITHHELD", "no")
    (gate := tmp_path / "gate").mkdir()

    async def test(table):
        variables = [("variable", {"name": name}) for name in ("GIVEN", "WITHHELD")]
        ended = await table.play(policy := Script(call(*variables, ("divide", {})), "Done."))
        assert policy.asks[0].tools[0]["function"]["parameters"]["required"] == ["a"]
        assert policy.observed[:2] == ["yes", "unset"]
        assert counted(ended) == {"tool_calls": 3, "bad_calls": 1}

        meeting = Script(call(("meet", {"folder": str(gate), "name": "a", "count": 2})), "Done.")
        neighbour = table.play(meeting)
        await until((gate / "a").exists)
        (gate / "a").unlink()
        culprit = table.play(Script(call(("misbehave", {"how": "exit"}))))
        await until((gate / "a").exists)  # It is called again.
        (gate / "b").touch()
        assert (counted(await neighbour), meeting.observed) == ({"tool_calls": 1}, ["a"])
        assert "the MCP server was lost" in (await culprit).error

    command = ["python", FILE, "stdio"]
    run(tmp_path, test, kind="tools", mcp_command=command, mcp_env=["GIVEN"], retries=0)


def test_an_mcp_server_at_a_url_gets_its_token_which_no_error_shows(tmp_path, monkeypatch):
    app = functions.server().streamable_http_app()

    async def guarded(scope, receive, send):
        if scope["type"] != "http" or (b"authorization", b"Bearer right") in scope["headers"]:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 401})
        return await send({"type": "http.response.body"})

    async def test(table):
        (gate := tmp_path / "gate").mkdir()
        alone = ("meet", {"folder": str(gate), "name": "a", "count": 2})
        await table.play(policy := Script(call(("divide", {"a": 4}), alone), "Done."))
        assert json.loads(policy.observed[0]) == {"quotient": 4}
        assert policy.observed[1] == "Error: meet was stopped after 1 s"
        (gate / "b").touch()

    with socket.create_server(("127.0.0.1", 0)) as listening:
        server = uvicorn.Server(uvicorn.Config(guarded, log_config=None))
        (thread := threading.Thread(target=server.run, args=[[listening]])).start()
        url = f"http://127.0.0.1:{listening.getsockname()[1]}/mcp"
        settings = {"kind": "tools", "mcp_url": url, "mcp_token_env": "TOKEN", "deadline": 1}
        try:
            monkeypatch.setenv("TOKEN", "right")
            run(tmp_path, test, **settings)
            monkeypatch.setenv("TOKEN", "mistaken")
            with pytest.raises(InputError, match=r"environment.mcp_url: cannot connect") as raised:
                played(tmp_path / "again", **settings)
            assert "mistaken" not in str(raised.value)
        finally:
            server.should_exit = True
            thread.join()


def test_the_calculator_does_arithmetic_and_nothing_else():
    calculator = runpy.run_path(RECIPES / "tools.py")["calculator"]
    sums = {" (48 + 24) / 3": "24", "0.1 + 0.2": "0.3", "-2**10": "-1024", "7 // 2 % 2": "1"}
    assert {each: calculator(each) for each in sums} == sums
    for refused in ("len('a')", "x", "'a' * 9", "9**9**9", "1e308 * 9", "1/0", "1+" * 999, "1 +"):
        with pytest.raises((ValueError, ArithmeticError, SyntaxError)):
            calculator(refused)
