import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from support.endpoints import endpoint
from support.runs import metrics_of, refusal

from saltus import SaltusError, Task, logs
from saltus.aio import run_sync
from saltus.audit.checkup import check_env
from saltus.envs import Toolbox
from saltus.recipe.load import load_environment
from saltus.rollout import Attempt
from saltus.rollout.episodes import play_one
from saltus.toolcalls import read_results
from saltus.train import evaluate, train

ROOT = Path(__file__).parents[2]
RECIPE = str(ROOT / "examples/support/recipe.toml")
KEY = "sk-a-very-secret-key"
CANCEL = 'cancel_order({"number": 101, "reason": "mistake"})'
SERVER = """
from mcp.server import MCPServer

def build(state):
    server = MCPServer("shop")

    @server.tool()
    def cancel_order(number: int, reason: str) -> str:
        state["orders"][str(number)].update(status="cancelled", reason=reason)
        return "Cancelled."

    return server

if __name__ == "__main__":
    server = build(kept := {})

    @server.tool()
    def load_state(state: dict) -> None:
        kept.update(state)

    @server.tool()
    def dump_state() -> dict:
        return kept

    server.run()
"""
WAITING = """
import asyncio

class Door:
    def __init__(self, state):
        self.bell = asyncio.Event()

    async def wait(self) -> str:
        await self.bell.wait()
        return "Opened."

    async def ring(self) -> str:
        self.bell.set()
        return "Rang."
"""


@pytest.fixture
def copied(tmp_path):
    return shutil.copytree(Path(RECIPE).parent, tmp_path / "my agent")


def played(actions, recipe=RECIPE, row=None, **settings):
    """An episode of the task cancel-kettle, with `row` laid over it. No `actions` is the expert."""
    make_env, limits = load_environment(str(recipe), settings)
    task = next(task for task in make_env().tasks("train") if task.id == "cancel-kettle")
    task, script = Task(task.id, {**task.data, **(row or {})}), iter(actions or ())

    async def player(game):
        while not game.done:
            await game.step(next(script) if actions else await game.ask(str, "expert"))

    return run_sync(play_one(Attempt(task, 0, "0"), make_env, limits, player))


def test_the_example_is_sound_and_its_references_win():
    assert not check_env(RECIPE, tasks=6, attempts=2).faults
    episode = played(None, weights={"calls": 0.5})
    assert (episode.success, episode.reward, episode.metadata) == (True, 1.5, {"kind": "cancel"})


@pytest.mark.parametrize(
    ("actions", "right_state", "said_all"),
    [
        (["Which?", CANCEL, "You get $14."], 1, 1),
        (["Which?", "You get $14."], 0, 1),
        (["Which?", CANCEL, "You get $140."], 1, 0),
        (["Which?", CANCEL, "You get $14.50."], 1, 0),
        (["Which?", CANCEL, "You get $14.00."], 1, 1),
        (["Which?", f"{CANCEL}\n{CANCEL.replace('101', '102')}", "You get $14."], 0, 1),
    ],
)
def test_success_needs_the_whole_state_and_the_words(actions, right_state, said_all):
    signals = (episode := played(actions)).steps[-1].signals
    assert (signals["right_state"], signals["said_all"]) == (right_state, said_all)
    assert episode.success == episode.reward == right_state * said_all


def test_running_out_of_steps_fails_and_escapes_no_penalty():
    episode = played(["$14 " * 50, CANCEL], max_steps=2)
    assert (episode.ending, episode.success, episode.reward) == ("turn_limit", False, -0.1)


def test_the_settings_of_the_toolbox(copied):
    (copied / "mine.py").write_text(WAITING)
    defaults = {"row": {"reference": []}, "tools": [f"{copied}/mine.py:Door"]}
    for settings, results in (
        ({"in_order": False}, ["Opened.", "Rang."]),
        ({"in_order": True, "tool_timeout": 0.2}, ["Error: wait gave no answer in 0.2 s.", "Rang."]),
        ({"in_order": False, "result_chars": 5}, ["Opene\n[2 more characters were cut]", "Rang."]),
    ):
        episode = played(["wait({})\nring({})"], max_steps=1, **defaults | settings)
        assert read_results(episode.final_observation)[0] == results, episode.error


def test_a_users_check_replaces_the_comparison(copied):
    (copied / "mine.py").write_text("def check(case):\n    return not case.calls")
    assert played(["Which?", "$14"], check=f"{copied}/mine.py:check").success


@pytest.mark.parametrize(
    "tools", ["./server.py:build", [sys.executable, "server.py"]], ids=["object", "child"]
)
def test_an_mcp_server_holds_the_state(copied, tools, monkeypatch):
    (copied / "server.py").write_text(SERVER)
    monkeypatch.chdir(copied if isinstance(tools, str) else ROOT)
    actions = ["Which?", "dump_state({})", CANCEL, "$14"]
    episode = played(actions, copied / "recipe.toml", {"reference": []}, tools=[tools])
    assert episode.success and not episode.steps[1].valid
    assert [tool["function"]["name"] for tool in episode.steps[0].tools] == ["cancel_order"]


def test_an_endpoint_plays_the_customer_and_another_judges():
    lines = {"Hello. How can I help?": "Cancel 101.", "$14": "###STOP###"}
    with endpoint(lambda heard: lines.get(heard, "Grade: 5")) as (url, requests):
        remote = {"model": "m", "base_url": url}
        episode = played([CANCEL, "$14"], customer=remote, judge=remote, rubric="Kind?", weights={"judge": 1})
    assert (episode.steps[0].observation, episode.success, episode.reward) == ("Cancel 101.", True, 1.5)
    assert "kettle by mistake" in requests[0]["messages"][0]["content"]
    assert "cancel_order" not in str(requests[1]) and "Agent: $14" in requests[2]["messages"][0]["content"]


@pytest.mark.parametrize("max_steps", [2, 30])
def test_the_agent_may_act_on_what_a_customer_says_while_leaving(max_steps):
    lines = {"Hello. How can I help?": "Cancel 101.", "Shall I, for $14?": "Yes, please. ###STOP###"}
    with endpoint(lines.get) as (url, requests):
        remote = {"model": "m", "base_url": url}
        episode = played(["Shall I, for $14?", CANCEL, "Done."], customer=remote, max_steps=max_steps)
    assert episode.steps[1].observation == "Yes, please." and episode.success and len(requests) == 2


def test_a_script_that_has_run_out_agrees_once():
    assert played(["Which?", "Shall I cancel it?", CANCEL, "You get $14. Anything else?"]).success
    assert len(played(["Which?", "Shall I?", "Really?"]).steps) == 3


def test_an_outage_is_not_the_policys_failure_and_shows_no_key(monkeypatch):
    monkeypatch.setenv("THEIR_KEY", KEY)
    with endpoint(lambda heard: "Hi." if "help" in heard[:30] else (503, {}, f"no {KEY}")) as (url, requests):
        remote = {"model": "m", "base_url": url, "retries": 0, "key_variable": "THEIR_KEY"}
        alone = played(["Which?"], customer=remote)
        unjudged = played(None, judge=remote, rubric="Kind?", weights={"judge": 1})
    assert (alone.ending, unjudged.ending) == ("error", "unscored") and alone.broken and unjudged.broken
    assert "the customer's endpoint" in alone.error and KEY not in repr([alone, unjudged])
    assert requests[0]["key"] == f"Bearer {KEY}"


@pytest.mark.parametrize(
    "setting",
    [
        f"customer={{model='m', base_url='http://127.0.0.1:1/v1', api_key='{KEY}'}}",
        f"customer={{model='m', base_url='http://me:{KEY}@127.0.0.1:1/v1'}}",
        f"judge={{model='m', base_url='http://127.0.0.1:1/v1', key_variable='{KEY}'}}",
        f"tools=['http://127.0.0.1:1/mcp?key={KEY}']",
    ],
)
def test_a_key_in_a_recipe_is_refused_before_anything_is_saved(setting, capsys, tmp_path):
    assert KEY not in refusal(
        capsys, "train", RECIPE, "--set", f"env.{setting}", "--out", str(tmp_path / "run")
    )
    assert not (tmp_path / "run").exists()


def test_an_endpoint_is_evaluated_with_pass_k_and_the_score_of_doing_nothing(copied, tmp_path):
    tasks = copied / "tasks.jsonl"
    tasks.write_text(tasks.read_text().replace('"say": ["shipped"], ', ""))
    call = {
        "id": "1",
        "function": {"name": "change_address", "arguments": '{"number": 111, "address": "40 Elm Close"}'},
    }
    calling = 200, {}, json.dumps({"choices": [{"message": {"content": None, "tool_calls": [call]}}]})
    with endpoint(lambda heard: calling if "order 111" in heard else "I see.") as (url, requests):
        changes = {"endpoint": {"model": "m", "base_url": url}}
        tally = evaluate(copied / "recipe.toml", changes, out=tmp_path / "log.jsonl")
    assert tally.pass_k == pytest.approx([2 / 3] * 4) and tally.doing_nothing == pytest.approx(1 / 3)
    assert len(requests[0]["tools"]) == 3 and len(list(logs.read(tmp_path / "log.jsonl"))) == 12


@pytest.mark.integration
def test_the_example_warms_up_and_trains(tmp_path):
    small = {"rollout": {"tasks": 1, "group_size": 2, "reply_tokens": 4}, "eval": {"tasks": 1, "attempts": 1}}
    changes = {"model.name": "tiny", "warmup.updates": 1, "warmup.episodes": 2, "train.updates": 1}
    train(RECIPE, small | changes, out=tmp_path)
    warmup, _ = metrics_of(tmp_path)
    assert warmup["success"] == warmup["signal_reward_calls"] == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"script": ["Hi"]}, "expect: Field required"),
        ({"script": "Hi", "expect": {}}, "script: Input should be a list"),
        ({"script": ["Hi"], "expect": {}, "says": []}, "says: Extra"),
        ({"scenario": "Ask.", "expect": {}}, "has no script"),
    ],
)
def test_a_faulty_task_is_refused_by_its_line(row, message, tmp_path):
    (file := tmp_path / "tasks.jsonl").write_text(json.dumps(row) + "\n")
    with pytest.raises(SaltusError, match=f"tasks.jsonl.*{message}"):
        played(None, file=str(file))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights.sucess": 1}, "did you mean 'env.weights.success'"),
        ({"weights.rambles": None}, "env.weights.rambles is missing"),
        ({"rubric": "Kind?"}, "go together"),
        ({"state": RECIPE}, "env.state: cannot read"),
    ],
)
def test_faulty_settings_are_refused(settings, message):
    with pytest.raises(SaltusError, match=message):
        played(None, **settings)


def test_a_reference_to_no_tool_is_reported():
    assert "did you mean 'find_order'" in played(None, row={"reference": [{"name": "find_orders"}]}).error


def test_the_manuals_environment_plays():
    names = {}
    page = (ROOT / "docs/own-environment.md").read_text()
    exec(re.findall(r"`sums.py`:\s+```python\n(.*?)```", page, re.DOTALL)[0], names)
    env = names["Sums"]()
    assert env.reset(None, 0).tools and isinstance(env.tools, Toolbox)
    assert "5535" in run_sync(env.step('multiply({"a": 123, "b": 45})')).observation.content
    assert run_sync(env.step("5535")).reward == 1.2
