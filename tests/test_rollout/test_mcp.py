"""Tools by schema, and the tools of real MCP servers over stdio and HTTP."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import tasks
from tasks import call, calls_then_done, script, tool_results

import isograd
from isograd import InputError, Tool

SERVER = '''
import json, os, sys
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

with open("pids", "a") as file:
    print(os.getpid(), file=file)
server = MCPServer("shop", log_level="ERROR")

class Item(BaseModel):
    name: str
    sizes: list[int]

@server.tool()
def order(items: list[Item], note: str | None = None) -> str:
    """Order items."""
    return json.dumps([[item.model_dump() for item in items], note])

@server.tool()
def refuse() -> str:
    """Always fails."""
    raise ToolError("out of stock: try é")

@server.tool()
def variables() -> str:
    """Show two variables."""
    return " ".join(os.environ.get(name, "-") for name in ("SHOP_CITY", "SHOP_TOKEN", "OTHER_TOKEN"))

@server.tool()
def die() -> str:
    """End the server."""
    os._exit(1)

server.run(*(["streamable-http"] if sys.argv[1:] else []), **({"port": int(sys.argv[1])} if sys.argv[1:] else {}))
'''
COMMAND = f"{sys.executable} server.py"
ITEMS = [{"name": "hat", "sizes": [1, 2]}, {"name": "7", "sizes": []}]
PARAMETERS = {"type": "object", "properties": {"a": {"type": "array", "items": {"type": "object"}}}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tasks.save_model(tmp_path_factory.mktemp("tools"))


@pytest.fixture
def grpo(cli, model):
    cli.write("server.py", SERVER)

    def run(**options):
        defaults = {"data": [{"question": "Go."}], "steps": 1, "group_size": 2, "reward": lambda solution_str: 1}
        return isograd.grpo(model=model, output="run", overwrite=True, **defaults | options).metrics

    return run


def servers_alive():
    pids = [int(pid) for pid in Path("pids").read_text().split()]
    assert pids
    return [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "function", "function": {"name": "f", "description": "Does.", "parameters": PARAMETERS}},
        {"type": "function", "name": "f", "description": "Does.", "parameters": PARAMETERS},
        {"name": "f", "description": "Does.", "input_schema": PARAMETERS},
        {"name": "f", "description": "Does.", "inputSchema": PARAMETERS},
    ],
)
def test_a_schema_in_any_form_reaches_the_template(schema):
    expected = {"type": "function", "function": {"name": "f", "description": "Does.", "parameters": PARAMETERS}}
    assert Tool(schema, print).schema == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((print, {"name": "f"}), "with a dict first"),
        ((PARAMETERS, print), "needs a name"),
        (({"name": "f", **PARAMETERS}, print), "under parameters"),
        (({"name": "f", "parameters": {"type": int}}, print), "is not JSON"),
    ],
)
def test_a_wrong_tool_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        Tool(*arguments)


def test_a_tool_from_a_file_gets_nested_arguments(cli, grpo, monkeypatch):
    schema = {"name": "look-up", "parameters": PARAMETERS}
    cli.write("t.py", f"import isograd\nasync def f(a, code): return a, code\ntool = isograd.Tool({schema}, f)\n")
    script(monkeypatch, calls_then_done(call("look-up", a=ITEMS, code=None)))
    grpo(tools="t.py:tool")
    assert tool_results(cli.rows("run/samples.jsonl")[0]) == [str((ITEMS, None))]


def test_a_server_over_stdio_gives_results_and_errors_and_gets_no_secret_unasked(cli, grpo, monkeypatch):
    for name, value in {"SHOP_CITY": "Oslo", "SHOP_TOKEN": "for-the-shop", "OTHER_TOKEN": "not-for-it"}.items():
        monkeypatch.setenv(name, value)
    calls = call("order", items=ITEMS, note="12") + call("refuse") + call("order", items=3) + call("variables")
    script(monkeypatch, calls_then_done(calls))
    (row,) = grpo(mcp=f"SHOP_TOKEN=$SHOP_TOKEN {COMMAND}")
    ordered, refused, invalid, variables = tool_results(cli.rows("run/samples.jsonl")[0])
    assert json.loads(ordered) == [ITEMS, "12"] and variables == "- for-the-shop -"
    assert refused.startswith("{'error'") and "out of stock: try é" in refused and "valid list" in invalid
    assert (row["tool_calls"], row["tool_errors"], row["failed_frac"]) == (4, 2, 0)
    assert len(Path("pids").read_text().split()) == 1 and not servers_alive()
    assert "for-the-shop" not in Path("run/config.yaml").read_text()


@pytest.mark.slow
def test_only_the_named_environment_gets_a_servers_tools(cli, grpo, monkeypatch):
    room = type("Room", (), {"reset": lambda self: "Go."})
    script(monkeypatch, calls_then_done(call("order", items=[])))
    grpo(data=[{"environment": name} for name in "ab"], env={"a": room, "b": room}, mcp=f"b={COMMAND}")
    results = {row["source"]: tool_results(row) for row in cli.rows("run/samples.jsonl")}
    assert results == {"a": [], "b": ["[[], null]"]}


@pytest.mark.slow
def test_a_server_that_dies_fails_its_episodes_and_is_started_again(cli, grpo, monkeypatch):
    def policy(prompt, member):
        return calls_then_done(call("die") if "Die." in prompt else call("order", items=[]))(prompt, member)

    script(monkeypatch, policy)
    with pytest.warns(match="the connection to the MCP server .* was lost"):
        rows = grpo(mcp=COMMAND, data=[{"question": "Die."}, {"question": "Go."}], steps=2, batch_size=1, shuffle=False)
    assert [row["failed_frac"] for row in rows] == [1, 0] and not servers_alive()


@pytest.mark.slow
@pytest.mark.parametrize("error", [InputError, KeyboardInterrupt])
def test_a_server_that_ignores_the_end_of_its_input_is_ended_after_an_error_or_ctrl_c(grpo, error):
    def reward(solution_str):
        return 1 / 0 if error is InputError else os.kill(os.getpid(), signal.SIGINT) or 1

    with pytest.raises(error):
        grpo(mcp=f"echo $$ >> pids; {COMMAND}; exec sleep 600", reward=reward, steps=3, max_new_tokens=2)
    assert not servers_alive()


@pytest.mark.slow
def test_a_server_over_http_whose_outage_is_not_the_policys_fault(cli, grpo, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    server = subprocess.Popen([sys.executable, "server.py", str(port)])
    try:
        while socket.socket().connect_ex(("127.0.0.1", port)):
            assert server.poll() is None
            time.sleep(0.1)
        script(monkeypatch, calls_then_done(call("order", items=ITEMS)))
        with pytest.warns(match="was lost"):
            rows = grpo(mcp=f"http://127.0.0.1:{port}/mcp", steps=2, callbacks=lambda step: server.kill())
    finally:
        server.kill()
        server.wait()
    assert json.loads(tool_results(cli.rows("run/samples.jsonl")[0])[0]) == [ITEMS, None]
    assert [row["failed_frac"] for row in rows] == [0, 1]


def test_the_clients_text_for_a_failing_gateway_is_the_one_that_we_look_for():
    from mcp.client import streamable_http

    from isograd.rollout.players.mcp_servers import _HTTP_FAILURE

    assert f'message="{_HTTP_FAILURE}"' in Path(streamable_http.__file__).read_text()


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ("no-such-program", "the MCP server `no-such-program` did not answer"),
        ("server --api-key abcd1234efgh", "mcp holds a secret"),
        ("https://me:hunter22@127.0.0.1:9/mcp", "mcp holds a secret"),
        ("BOT_TOKEN=abcd1234efgh server", "mcp holds a secret"),
        ("shop=server", "env has no environment of that name"),
        ("API_KEY=$API_KEY false", "did not answer"),
    ],
)
def test_a_server_that_cannot_be_used_is_refused(grpo, server, message):
    with pytest.raises(InputError, match=message) as error:
        grpo(mcp=server)
    assert "abcd1234efgh" not in str(error.value) and "hunter22" not in str(error.value)
