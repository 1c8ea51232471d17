"""A newcomer's first wrong call says what the right one is."""

import re

import pytest
from support.runs import refusal

from saltus import Episode, SaltusError, Step, logs
from saltus.adapt import unlearn
from saltus.audit import audit, check_env, compare, merge
from saltus.credit import assign, estimator
from saltus.report import diagnose, view
from saltus.train import evaluate, evolve, train

EPISODES = [Episode("a", (Step("door", action, reward),)) for action, reward in (("open", 1), ("wait", 0))]


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: assign("log.json"), "pass saltus.logs.read('log.json')"),
        (lambda: assign([{"task_id": "a"}]), "episodes[0] should be a saltus.Episode, not dict"),
        (lambda: assign(EPISODES[0]), "a list of episodes is wanted"),
        (lambda: estimator("grpo")([EPISODES]), "not list"),
        (lambda: diagnose("log.json"), "pass saltus.logs.read"),
        (lambda: diagnose(EPISODES, where="a=b"), "where should be a dict"),
        (lambda: view("page.html", "log.json"), "pass saltus.logs.read"),
        (lambda: view(EPISODES), "the file to write first"),
        (lambda: view("page.html", EPISODES, methods="grpo,salt"), "as in ['grpo', 'salt']"),
        (lambda: view("page.html", runs="runs/a"), "as in ['runs/a']"),
        (lambda: logs.read([{"messages": []}]), "not from a dict"),
        (lambda: logs.write("out.jsonl", [{}]), "not dict"),
        (lambda: merge("runs"), "as in ['runs']"),
        (lambda: audit("lake", "grpo,salt"), "as in ['grpo', 'salt']"),
        (lambda: compare("lake", "grpo,salt"), "as in ['grpo', 'salt']"),
        (lambda: compare("lake", vary={"train.updates": 3}), "as in [3]"),
        *[
            (lambda command=command: command("lake", ["seed=1"]), "changes should be a dict")
            for command in (train, evaluate, evolve, check_env, unlearn)
        ],
    ],
)
def test_a_wrong_kind_of_argument(tmp_path, monkeypatch, call, advice):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SaltusError, match=re.escape(advice)):
        call()
    assert not list(tmp_path.iterdir())


def test_a_first_environment(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kettle.py").write_text(
        "class Kettle:\n  def reset(self): ...\n  def step(self, action): ..."
    )
    assert refusal(capsys, "check-env", "kettle:Kettle").endswith("is named as ./kettle.py:Kettle")
    said = refusal(capsys, "check-env", "./kettle.py:Kettle")
    assert said.endswith("has reset(self); it should be reset(self, task, seed)")


def test_a_first_log(tmp_path, capsys):
    logs.write(log := tmp_path / "log.jsonl", EPISODES)
    assert "is a recipe for `saltus train`" in refusal(capsys, "credit", log, "--method", "ppo")
    assert "(the first has " in refusal(capsys, "credit", log, "--reward-field", "scor")
