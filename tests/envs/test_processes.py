"""Environments in processes, and Pythons, of their own."""

import os
import random
import subprocess
import sys
import time
import venv
from pathlib import Path

import psutil
import pytest
from support.runs import ENVIRONMENT, refusal

from saltus import Image, SaltusError, Task, subprocesses
from saltus.aio import run_sync
from saltus.envs import Observation, Outcome, processes, wire
from saltus.envs.lake import Lake
from saltus.recipe.load import load_environment
from saltus.rollout import Attempt
from saltus.rollout.episodes import play_all, play_one

UNRULY = f"{Path(__file__).parents[2] / 'benchmarks/unruly.py'}:Unruly"
DICE = """
import random, sys
import only_here

class Dice:
    def __init__(self, sides=6):
        self.sides = sides
    async def reset(self, task, seed):
        print("noise")
        self.instructions = f"{only_here.WORD} {task.id} {'pydantic' in sys.modules}"
        return "roll"
    def step(self, action):
        return "rolled", random.randrange(self.sides), False
"""


@pytest.fixture(autouse=True)
def no_children():
    with subprocesses.dismissed():  # Other tests in this process may have left pools of theirs.
        pass
    with subprocesses.dismissed():
        yield


def played(make_env, settings, count=1, task=None):
    async def first_choice(game):
        while not game.done:
            await game.step((game.observation.choices or ["go"])[0])

    attempts = [Attempt(task or Task("t"), 5, str(number)) for number in range(count)]

    async def one(attempt):
        return await play_one(attempt, make_env, settings, first_choice)

    if count == 1:
        return [run_sync(one(attempts[0]))]
    return run_sync(play_all(attempts, one, settings.concurrency, lambda *_: None))


def living(marked=""):
    """Processes below this one, by their mark, since orphans have another parent."""
    mark, processes = subprocesses.mark()[subprocesses.MARK].rpartition("/")[0], []
    for process in psutil.process_iter(["environ", "cmdline"]):
        if (process.info["environ"] or {}).get(subprocesses.MARK, "").startswith(mark):
            processes += [process] * (marked in " ".join(process.info["cmdline"]))
    return processes


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    raise AssertionError


def test_a_process_changes_no_episode():
    task = Lake().tasks("train")[0]
    here, there = (played(*load_environment("lake", {"process": apart}), 3, task) for apart in (False, True))
    assert here == there and here[0].steps


def test_records_cross_as_they_are():
    outcome = Outcome(Observation(("a\ud800", Image(b"\0\1")), ["x"], tools=[{"name": "f"}]), float("inf"))
    lake = Lake()
    lake.reset(lake.tasks("train")[0], 0)
    for value in (outcome, lake.transitions(), {"dict": [Path("a"), (1, {2: None})]}):
        assert wire.decode(wire.encode(value)[wire.HEADER :]) == value


def test_another_python_needs_no_saltus_and_global_chance_follows_the_seed(tmp_path, capfd):
    venv.create(tmp_path / "other")
    [packages] = (tmp_path / "other").glob("lib/*/site-packages")
    (packages / "only_here.py").write_text("WORD = 'hello'")
    (tmp_path / "dice.py").write_text(DICE)
    (tmp_path / "dice.toml").write_text(
        '[env]\nname = "./dice.py:Dice"\npython = "other/bin/python"\nsides = 1000\n[rollout]\nmax_turns = 3'
    )
    make_env, settings = load_environment(str(tmp_path / "dice.toml"), {})
    assert settings.concurrency == processes.CONCURRENCY
    draw = random.Random(5)
    rolls = [draw.randrange(1000) for _ in range(3)]
    episodes = played(make_env, settings.model_copy(update={"concurrency": 2}), 5)
    assert [[step.reward for step in episode.steps] for episode in episodes] == [rolls] * 5
    assert len(living()) == 2 and "noise" not in capfd.readouterr().out

    async def read(game):
        assert game.instructions == "hello t False"

    assert not run_sync(play_one(Attempt(Task("t"), 0, ""), make_env, settings, read)).error
    with pytest.raises(SaltusError, match="unexpected keyword argument 'side'"):
        played(*load_environment(str(tmp_path / "dice.toml"), {"side": 2}), 2)


@pytest.mark.integration
@pytest.mark.pitfall(41, 42, 43)
@pytest.mark.parametrize(
    ("fate", "ending", "message"),
    [
        ("blocks in C", "timeout", "step took over 2 s"),
        ("exits", "error", "died in step (exit status 3)"),
        ("segfaults", "error", "died in step (signal 11)"),
        ("raises", "error", "step raised RuntimeError: the door is stuck (at unruly.py"),
        ("returns None", "error", "broke the contract"),
        ("returns an object", "error", "cannot be sent between processes"),
    ],
)
def test_a_failure_costs_one_episode_and_leaves_nothing_running(fate, ending, message):
    changes = {"always": fate, "rollout.step_timeout": 2 if ending == "timeout" else 60}
    [episode] = played(*load_environment(UNRULY, changes))
    assert (episode.ending, episode.success) == (ending, None) and message in episode.error
    wait_until(lambda: not living())


def test_a_process_is_used_again_until_it_leaks_or_dies(monkeypatch):
    monkeypatch.setattr(processes, "LEAK", 25 * 2**20)
    make_env, settings = load_environment(UNRULY, {"always": "behaves", "leak": 10 * 2**20})
    pids = [played(make_env, settings)[0].steps[0].state for _ in range(5)]
    assert pids[:4] == [pids[0]] * 4 and pids[4] != pids[0] != str(os.getpid())
    (idle := psutil.Process(int(pids[4]))).kill()
    wait_until(lambda: idle.status() == psutil.STATUS_ZOMBIE)
    assert played(make_env, settings)[0].success


@pytest.mark.pitfall(43)
def test_no_child_outlives_a_killed_run():
    script = f"""
from saltus import Task
from saltus.envs.host import Host
from saltus.envs.processes import Isolated
from saltus.aio import run_sync

async def hang():
    async with Host(Isolated({UNRULY!r}, {{"always": "blocks in C"}}), 600) as host:
        for call in [("reset", Task("t"), 0), ("reseed", 0), ("step", "left")]:
            await host.call(*call)

run_sync(hang())
"""
    run = subprocess.Popen([sys.executable, "-c", script], env=ENVIRONMENT | subprocesses.mark())
    wait_until(lambda: len(living("sleep 600")) == 2)
    family = psutil.Process(run.pid).children(recursive=True)
    assert len(family) == 4  # The watcher, the worker and its two.
    run.kill()
    run.wait()
    wait_until(lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in family))


def test_faulty_settings_are_refused(capsys):
    assert "no program" in refusal(capsys, "play", "lake", "--set", "python=./none/python")
    assert "needs a process" in refusal(
        capsys, "play", "lake", "--set", "python=python3", "--set", "process=false"
    )
    assert "env.process" in refusal(capsys, "play", "lake", "--set", "process=7")
