import asyncio
import functools
import json
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from typing import Literal

import psutil
import pydantic
import pytest
import uvicorn
from mcp.server import MCPServer
from support.endpoints import endpoint

from saltus import SaltusError
from saltus.aio import run_sync
from saltus.envs import Rewards, Rubric, Toolbox
from saltus.toolcalls import read_results

SERVER = """
import os
from mcp.server import MCPServer

server = MCPServer("child")

@server.tool()
def pid() -> int:
    return os.getpid()

@server.tool()
def crash() -> None:
    os._exit(1)

server.run()
"""


class Point(pydantic.BaseModel):
    x: int


def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: The first.
    """
    return a + b


def answer(toolbox, action):
    outcome = run_sync(toolbox.run(action))
    return read_results(outcome.observation.content)[0], outcome.valid, outcome.signals["tool_error"]


@contextmanager
def opened(*sources, **settings):
    toolbox = Toolbox(*sources, **settings)
    try:
        run_sync(toolbox.open())
        yield toolbox
    finally:
        run_sync(toolbox.close())


def test_a_schema_comes_from_the_signature_and_the_docstring():
    properties = {
        "a": {"type": "integer", "description": "The first."},
        "b": {"type": "integer", "default": 1},
    }
    assert Toolbox(add).show("").tools[0]["function"] == {
        "name": "add",
        "description": "Add two numbers.",
        "parameters": {"type": "object", "properties": properties, "required": ["a"]},
    }


def test_arguments_arrive_as_their_types_and_a_partial_keeps_its_own():
    async def move(json: Point, copy: Literal["up"], owner: str):
        return {"to": json.x + 1, "owner": owner}

    toolbox = Toolbox(functools.partial(move, owner="é"))
    assert answer(toolbox, 'move({"json": {"x": 1}, "copy": "up"})') == (['{"to":2,"owner":"é"}'], True, 0)
    assert not answer(toolbox, 'move({"json": {"x": 1}, "copy": "up", "owner": "me"})')[1]
    assert toolbox.called("move", copy="up") and not toolbox.called("move", owner="me")


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ('<tool_call>{"name": "add", "argu', "could not be read"),
        ("add(a=1)", "could not be read"),
        ('ad({"a": 1})', "did you mean 'add'"),
        ("add([1])", "a JSON object"),
        ("add({})", "a: Field required"),
        ('add({"a": "one"})', "a: Input should be a valid integer"),
        ('add({"a": 1, "c": 2})', "c: Extra inputs"),
    ],
)
def test_a_faulty_call_is_an_invalid_move_that_says_why(action, message):
    [result], valid, error = answer(Toolbox(add), action)
    assert message in result and not valid and error == 1


def test_words_are_no_call():
    assert run_sync(Toolbox(add).run("I will add (if I may).")) is None


@pytest.mark.parametrize("error", [KeyError("k"), StopIteration(), SystemExit(3), TimeoutError("theirs")])
def test_an_exception_costs_only_its_call(error):
    def fail():
        raise error

    (failed, added), valid, flagged = answer(Toolbox(fail, add), 'fail({})\nadd({"a": 1})')
    assert failed.startswith(f"Error: {type(error).__name__}") and (added, valid, flagged) == ("2", True, 1)


def test_calls_run_at_once_unless_they_must_keep_their_order():
    barrier, order = threading.Barrier(2), []

    def meet():
        return barrier.wait(10) >= 0

    async def note(turns: int):
        for _ in range(turns):
            await asyncio.sleep(0)
        order.append(turns)

    assert answer(Toolbox(meet), "meet({})\nmeet({})")[0] == ["true", "true"]
    answer(Toolbox(note, in_order=True), 'note({"turns": 500})\nnote({"turns": 0})')
    assert order == [500, 0]


def test_a_hang_and_a_flood_are_both_cut_visibly():
    freed = threading.Event()

    def block():
        freed.wait()

    async def sleep():
        await asyncio.Event().wait()

    assert answer(Toolbox(block, sleep, timeout=0.05), "block({})\nsleep({})") == (
        [f"Error: {name} gave no answer in 0.05 s." for name in ("block", "sleep")],
        True,
        1,
    )
    freed.set()
    assert answer(Toolbox(add, result_chars=2), 'add({"a": 12344})')[0] == [
        "12\n[3 more characters were cut]"
    ]


def test_what_cannot_be_a_tool_is_refused():
    def untyped(a): ...

    def opaque(a: threading.Thread): ...

    refused = {"a name and a type": [untyped], "JSON": [opaque], "two tools": [add, add], "no tools": [7]}
    for message, sources in refused.items():
        with pytest.raises(SaltusError, match=message):
            Toolbox(*sources)


@contextmanager
def served(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        runner = uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error"))
        (thread := threading.Thread(target=runner.run, args=([listener],))).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            runner.should_exit = True
            thread.join()


def test_an_mcp_server_as_an_object_and_at_a_url():
    (server := MCPServer("sums")).add_tool(add)
    with served(server) as url:
        for source in (server, f"{url}?episode=1"):
            with opened(source) as toolbox:
                assert toolbox.show("").tools[0]["function"]["parameters"]["required"] == ["a"]
                assert answer(toolbox, 'add({"a": 1})\nadd({"a": 2, "b": 2})') == (["2", "4"], True, 0)
                assert answer(toolbox, 'add({"a": "one"})')[2] == 1


def test_a_server_at_a_url_that_goes_down_is_not_the_policys_failure():
    (server := MCPServer("sums")).add_tool(add)
    with served(server) as url:
        run_sync((toolbox := Toolbox(url)).open())
    for _ in range(2):
        with pytest.raises(SaltusError, match="has gone"):
            answer(toolbox, 'add({"a": 1})')
    run_sync(toolbox.close())


def test_a_child_server_ends_with_its_toolbox_and_its_crash_is_not_the_policys():
    with opened([sys.executable, "-c", SERVER]) as toolbox:
        pid = int(answer(toolbox, "pid({})")[0][0])
    assert not psutil.pid_exists(pid)
    with opened([sys.executable, "-c", SERVER]) as toolbox, pytest.raises(SaltusError, match="has gone"):
        answer(toolbox, "crash({})")
    with pytest.raises(SaltusError, match="did not start"), opened([sys.executable, "-c", "pass"]):
        pass


def test_a_stuck_server_dies_with_a_run_that_is_killed():
    stuck = "import os, time; os.write(2, b'%d\\n' % os.getpid()); time.sleep(60); os.write(2, b'alive')"
    run = f"import asyncio, saltus.envs as e; asyncio.run(e.Toolbox({[sys.executable, '-c', stuck]}).open())"
    with subprocess.Popen([sys.executable, "-c", run], stderr=subprocess.PIPE) as parent:
        assert psutil.pid_exists(int(parent.stderr.readline()))
        parent.kill()
        assert parent.stderr.read() == b""  # The server holds this pipe open for as long as it lives.


def test_importing_the_contract_stays_light():
    code = "import sys, saltus.envs; assert not {'pydantic', 'httpx', 'mcp', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def judged(reply):
    with endpoint(lambda prompt: reply) as (url, requests):
        rubric = Rubric("Be kind.", model="m", base_url=url, retries=0)
        rewards = Rewards(long=(-0.1, len), right=(1, lambda work: True), kind=(0.5, rubric))
        return run_sync(rewards.finish("</work>", "Bye.", success=True)), requests


def test_a_reward_is_the_weighted_sum_of_parts_that_are_logged_apart():
    outcome, [request] = judged("<think>Grade: 1</think>Grade: 2\nOn reflection:\n**Grade:** 8/10")
    assert outcome.signals == {"reward_long": 7, "reward_right": 1, "reward_kind": 0.8}
    assert outcome.reward == pytest.approx(0.7) and outcome.terminated and outcome.success
    assert request["messages"][0]["content"].count("</work>") == 1


CUT_OFF = json.dumps({"choices": [{"message": {"content": "Grade: 1"}, "finish_reason": "length"}]})


@pytest.mark.parametrize(
    "reply", [(503, {}, "down"), "Lovely.", "Grade: 11", "Grade: 4/5", (200, {}, CUT_OFF)]
)
def test_without_a_grade_an_episode_is_unscored(reply):
    outcome = judged(reply)[0]
    assert outcome.reward is None and "the reward kind has no score" in outcome.unscored


@pytest.mark.parametrize("rule", [lambda _: None, lambda _: float("nan"), lambda _: "1", lambda _: 1 / 0])
def test_a_broken_rule_is_named(rule):
    with pytest.raises(SaltusError, match="the reward mine"):
        run_sync(Rewards(mine=(1, rule)).finish("", "", success=False))
    with pytest.raises(SaltusError, match="a weight and a function"):
        Rewards(mine=rule)
