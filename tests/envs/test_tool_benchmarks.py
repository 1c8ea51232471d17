import importlib.util
import json
import sys

import pytest
from support.endpoints import endpoint
from support.third_party import assert_sound, scripted

from saltus import SaltusError, Task
from saltus.aio import run_sync
from saltus.envs.adapters.bfcl import BFCL
from saltus.envs.adapters.tau_bench import TauBench
from saltus.toolcalls import read_results

TOOLS = """
def tool(name, invoke):
    info = {"type": "function", "function": {"name": name, "description": name, "parameters": {}}}
    return type(name, (), {"invoke": staticmethod(invoke), "get_info": staticmethod(lambda: info)})

def book(data, seat):
    if seat in data["seats"]:
        return "Error: taken"
    data["seats"].append(seat)
    return "Booked"

ALL_TOOLS = [tool("book", book), tool("calculate", None), tool("transfer_to_human_agents", lambda _: "Bye")]
"""
TASKS = """
from types import SimpleNamespace as Record
{} = [
    Record(instruction="Book seat 2.", actions=[Record(name="book", kwargs=dict(seat=2))], outputs=["1200"]),
    Record(instruction="Book seat 1.", actions=[], outputs=[]),
]
"""
BOOK = 'book({"seat": 2})'


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """In tau-bench's layout. As there, its packages cannot be imported without LiteLLM."""
    root = tmp_path_factory.mktemp("checkout")
    shared = {"tools": TOOLS, "wiki": "WIKI = 'Be fair.'", "data": "load_data = lambda: {'seats': [1]}"}
    lists = {
        "retail": {
            f"tasks_{name}": TASKS.format(f"TASKS_{name.upper()}") for name in ("train", "dev", "test")
        },
        "airline": {"tasks_test": TASKS.format("TASKS")},
    }
    for domain, modules in lists.items():
        (folder := root / "tau_bench/envs" / domain).mkdir(parents=True)
        for name, text in {**shared, **modules, "__init__": "raise ImportError('litellm')"}.items():
            (folder / f"{name}.py").write_text(text)
    return root


def finish(env, choose):
    while not ((last := run_sync(env.step(choose(env)))).terminated or last.truncated):
        pass
    return last


def test_tau_bench_pays_for_the_database_and_the_outputs(checkout):
    assert_sound("tau_bench", root=str(checkout))
    cases = {
        (BOOK, "It is $1,200.", "Bye."): 1,
        (BOOK, "It is cheap.", "Bye."): 0,
        ("It is $1,200.", "Bye."): 0,
        ("It is $1,200.", BOOK, "transfer_to_human_agents({})"): 1,
    }
    for actions, reward in cases.items():
        env, script = TauBench(checkout, "airline"), iter(actions)
        assert run_sync(env.reset(env.tasks("test")[0], 0)).content == "Book seat 2."
        assert finish(env, lambda _, script=script: next(script)).reward == reward
        assert env.data == {"seats": [1, 2] if BOOK in actions else [1]}  # Judging leaves it as it was.
    assert env.tasks("train")[0].data["domain"] == "retail" and "tau_bench" not in sys.modules


def test_tau_benchs_tools_fail_as_observations_and_nothing_is_evaluated(checkout):
    sums = ["-(1 + 2) / 7", "9**9**9", "len('ab')"]
    calls = [f"calculate({json.dumps({'expression': text})})" for text in sums]
    action = "\n".join([*calls, 'book({"seat": 1})', 'book({"data": {}, "seat": 3})'])
    [episode] = scripted("tau_bench", [[action]], root=str(checkout))
    results = read_results(episode.final_observation)[0]
    assert results[0] == "-0.43" and results[3] == "Error: taken"
    assert all(result.startswith("Error") for result in results[1:]) and len(results) == 5


def test_tau_benchs_limits(checkout):
    [episode] = scripted("tau_bench", [[BOOK, "Bye."]], root=str(checkout), max_steps=1, result_chars=4)
    assert (len(episode.steps), episode.ending) == (1, "turn_limit")
    assert read_results(episode.final_observation)[0] == ["Book\n[2 more characters were cut]"]


def test_tau_benchs_customer_can_be_an_endpoint(checkout):
    with endpoint(lambda heard: "###STOP###" if heard == "Bye." else "Hi.") as (url, requests):
        [episode] = scripted(
            "tau_bench", [["Bye."]], root=str(checkout), customer={"model": "m", "base_url": url}
        )
    assert episode.ending == "finished" and "Book seat" in requests[0]["messages"][0]["content"]


def test_what_is_missing_comes_with_its_command(tmp_path, monkeypatch):
    with pytest.raises(SaltusError, match="git clone"):
        TauBench(tmp_path)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(SaltusError, match="pip install --no-deps bfcl-eval"):
        BFCL()


@pytest.mark.slow
def test_bfcls_references_score_1_and_doing_nothing_0():
    env = BFCL()
    splits = [env.tasks(split) for split in ("train", "validation", "test")]
    assert (
        sum(map(len, splits)) == 800 == 4 * sum(len({t.data["scenario"] for t in tasks}) for tasks in splits)
    )
    longest = Task("multi_turn_long_context_46", {"set": "long_context"})  # It has 34 calls in one turn.
    for task in [*splits[0][::10], longest]:
        for choose, reward in ((BFCL.expert, 1), (lambda env: env.idle_action, 0)):
            assert '"type": "dict"' not in json.dumps(env.reset(task, 0).tools)
            assert finish(env, choose).reward == reward, task.id


@pytest.mark.slow
def test_bfcl_offers_a_missing_function_late_and_runs_nothing_else():
    def names(seen):
        return {tool["function"]["name"] for tool in seen.tools}

    env = BFCL()
    seen = env.reset(Task("multi_turn_miss_func_0", {"set": "miss_func"}), 0)
    for action in ('_load_scenario({"scenario": {}})', "cd(folder=str(1))", 'cd({"place": "x"})'):
        assert not run_sync(env.step(action)).valid
    while env.turn < 3:
        assert "sort" not in names(seen)
        seen = run_sync(env.step(env.expert())).observation
    assert "sort" in names(seen)
    run_sync(env.step('mkdir({"dir_name": "uncalled_for"})'))
    last = finish(env, BFCL.expert)
    assert (last.reward, last.signals) == (0, {"turns_passed": 0.6})


@pytest.mark.slow
def test_bfcls_sets_and_limits():
    env = BFCL(["miss_param"], max_steps=1, result_chars=3)
    assert {task.data["set"] for task in env.tasks("train")} == {"miss_param"}
    env.reset(Task("multi_turn_base_0", {"set": "base"}), 0)
    first, second = (run_sync(env.step("pwd({})")) for _ in range(2))
    assert "more characters were cut" in first.observation.content
    assert (first.truncated, second.truncated) == (False, True)


@pytest.mark.slow
def test_bfcl_is_sound_in_its_own_process():
    assert_sound("bfcl")
