"""The wiring, against a stand-in with AppWorld's interface. Nothing here runs AppWorld itself."""

import json
import sys

import pytest
from benchmark_cases import bare_python, opened, played
from support.third_party import ONE_UPDATE

from saltus import SaltusError, Task
from saltus.envs.adapters import appworld
from saltus.recipe.load import load_recipe
from saltus.train import train

STAND_IN = """
import contextlib, io, os, pathlib
from types import SimpleNamespace as Bag

def load_task_ids(dataset_name):
    return [dataset_name.replace("_", "") + "_1"]

class AppWorld:
    def __init__(self, task_id, experiment_name):
        self.base_output_directory = pathlib.Path(os.environ["APPWORLD_ROOT"], "outputs", experiment_name)
        self.base_output_directory.mkdir(parents=True)
        self.task = Bag(supervisor=dict(first_name="Ann", last_name="Lee", email="a@b.c", phone_number="1"))
        self.answers = []
        finish = lambda answer=None: self.answers.append(answer)
        self.names = {"apis": Bag(supervisor=Bag(complete_task=finish))}

    def execute(self, code):
        try:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(code.strip(), self.names)
        except SyntaxError:
            return "Execution failed. Traceback:\\nSyntax error in line:"
        except Exception as error:
            return f"Execution failed. Traceback:\\n{error!r}"
        return printed.getvalue() or "Execution successful."

    def task_completed(self):
        return bool(self.answers)

    def evaluate(self):
        return Bag(success=self.answers == [4], pass_count=1 + (self.answers == [4]), num_tests=2)

    def close(self):
        pass
"""


@pytest.fixture
def table(tmp_path):
    for name in ("train_1", "dev_1", "testnormal_1", "testchallenge_1"):
        (folder := tmp_path / "data/tasks" / name).mkdir(parents=True)
        (folder / "specs.json").write_text(json.dumps({"instruction": "Add {2} and 2."}))
    python = bare_python(tmp_path / "venv", appworld=STAND_IN)
    return {"name": "appworld", "root": str(tmp_path), "python": python, "allow_unsandboxed": True}


def test_an_episode(table, tmp_path):
    recipe = load_recipe("appworld", {"env": table | {"max_steps": 5, "output_chars": 60}})
    assert "No real episode" in recipe.about.not_run
    make, tasks = opened(**recipe.env)
    assert {task.data["split"] for task in tasks["test"]} == {"test_normal", "test_challenge"}
    fenced = "First:\n```python\nx = 2\n```\nThen:\n```\nprint('x' * 69)\n```"
    game = played(
        make, tasks["train"][0], fenced, "1 / 0", "I give up", "apis.supervisor.complete_task(x + 2)"
    )
    assert game.details == {"split": "train", "scenario": "train", "instruction": "Add {2} and 2."}
    assert "Ann Lee" in game.instructions and game.instructions.endswith("Task: Add {2} and 2.")
    assert game.steps[1].observation == "x" * 60 + "\n[10 more characters were cut]"
    assert [(step.signals, step.valid, step.reward) for step in game.steps] == [
        ({"ran": 1}, True, 0),
        ({"ran": 0}, True, 0),
        ({"ran": 0}, False, 0),
        ({"ran": 1, "tests_passed": 1}, True, 1),
    ]
    assert game.success and not list((tmp_path / "outputs").iterdir())
    for actions, ending in ([appworld.AppWorld.idle_action], "finished"), (["pass"] * 5, "turn_limit"):
        game = played(make, tasks["validation"][0], *actions)
        assert (game.ending, game.success, game.steps[-1].signals["tests_passed"]) == (ending, False, 0.5)


def test_the_models_code_gets_no_keys_and_limited_memory(table, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "made-up")
    make, tasks = opened(**table)
    code = "import os, resource as r; print(os.getenv('SOME_API_KEY'), *r.getrlimit(r.RLIMIT_DATA))"
    printed = played(make, tasks["train"][0], code).observation.content.split()
    assert printed == ["None", *[str(appworld.MEMORY)] * 2]


@pytest.fixture
def importable(table, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(next(tmp_path.glob("venv/lib/*/site-packages")))
    monkeypatch.setenv("APPWORLD_ROOT", "")
    yield
    sys.modules.pop("appworld", None)


def test_prepare_costs_no_step(importable, tmp_path, monkeypatch):
    monkeypatch.setattr(appworld, "_confine", lambda allowed: None)
    env = appworld.AppWorld(tmp_path, max_steps=2)
    env.reset(Task("train_1", {"instruction": ""}), 0)
    env.prepare("def twice(x): return 2 * x")
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        env.prepare("1 / 0")
    outcome = env.step("print(twice(2))")
    assert (outcome.observation, outcome.truncated) == ("4\n", False)


def test_refusals(table, importable, tmp_path):
    for changes, message in [
        ({"allow_unsandboxed": False}, "no sandbox"),
        ({"python": None, "process": False}, "in the trainer's process"),
        ({"python": bare_python(tmp_path / "empty")}, "run pip install appworld"),
        ({"root": str(tmp_path / "empty")}, "run appworld install && appworld download data --root"),
        ({"output_chars": 0}, "at least 1"),
    ]:
        with pytest.raises(SaltusError, match=message):
            opened(**table | changes)


@pytest.mark.slow
def test_the_recipe_makes_an_update(table, tmp_path, monkeypatch):
    monkeypatch.setattr("saltus.train.setup.VOCABULARY_EPISODES", 1)
    changes = {"env": table | {"max_steps": 2}, "eval.tasks": 2, "rollout.context_tokens": None}
    summary = train("appworld", ONE_UPDATE | changes, out=tmp_path / "run")
    assert set(summary.after.by) == {"split=test_normal", "split=test_challenge"}
