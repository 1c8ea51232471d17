"""The wiring, against a stand-in with WebShop's interface. Nothing here runs WebShop itself."""

import pytest
from benchmark_cases import bare_python, opened, played
from support.third_party import ONE_UPDATE

from saltus import SaltusError, Task
from saltus.recipe.load import load_recipe
from saltus.train import train

STAND_IN = """
import random, types

class WebAgentTextEnv:
    def __init__(self, observation_mode="html", file_path=None, server=None, **kwargs):
        assert observation_mode == "text"
        wish = f"{'a' if kwargs.get('human_goals') else 'find a'} red mug under {random.random()}"
        goals = [{"instruction_text": f"{wish} {n}", "category": "kitchen"} for n in range(1600)]
        self.server = server or types.SimpleNamespace(goals=goals, user_sessions={})
        assert len(self.server.user_sessions) <= 1, "sessions pile up"
        self.prefix = kwargs.get("session_prefix") or ""
        self.reset()

    def reset(self, session=None):
        self.session, self.path = f"{self.prefix}{session}", []
        self.server.user_sessions[self.session] = self.goal = self.server.goals[session or 0]
        return self.step("")[0], None

    def get_available_actions(self):
        labels = [["search"], ["b01"], ["red", "buy now"]][min(len(self.path), 2)]
        return {"has_search_bar": not self.path, "clickables": labels}

    def step(self, action):
        assert "<a>" not in action
        self.path += [action] if action else []
        self.state = {"url": "/".join([self.session, *self.path])}
        done = action == "click[buy now]"
        page = f"Instruction: [SEP] {self.goal['instruction_text']} [SEP] page {len(self.path)}"
        return page, done * (1.0 if "click[red]" in self.path else 0.5), done, None
"""
FIND = ("Search[red mug]", "click[B01]")


@pytest.fixture
def table(tmp_path):
    (site := tmp_path / "shop/web_agent_site").mkdir(parents=True)
    (site / "envs.py").write_text(STAND_IN)
    (site / "utils.py").write_text(f"DEFAULT_FILE_PATH = {str(site / 'items.json')!r}")
    (site / "items.json").touch()
    (site.parent / "search_engine/indexes").mkdir(parents=True)
    return {"name": "webshop", "root": str(site.parent), "python": bare_python(tmp_path / "venv")}


def test_a_purchase(table):
    make, tasks = opened(**table)
    spans = {split: (min(int(task.id) for task in listed), len(listed)) for split, listed in tasks.items()}
    assert spans == {"test": (0, 500), "validation": (500, 1000), "train": (1500, 100)}
    game = played(make, Task("7"), "click[search]", "search[<a> x]", *FIND, "click[red]", "click[buy now]")
    assert [step.observation for step in game.steps] == [f"page {n}" for n in (0, 0, 0, 1, 2, 3)]
    assert [(step.valid, step.reward) for step in game.steps] == [
        *[(False, 0)] * 2,
        *[(True, 0)] * 3,
        (True, 1),
    ]
    assert game.success and game.instructions.endswith(" 7") and game.details["category"] == "kitchen"
    assert played(make, Task("7")).observation.choices is None
    assert played(make, Task("7"), *FIND).observation.choices == ("click[red]", "click[buy now]")
    hasty = played(opened(**table)[0], Task("7"), *FIND, "click[buy now]")  # In another process.
    assert (hasty.instructions, hasty.steps[2].state) == (game.instructions, game.steps[4].state)
    assert (hasty.success, hasty.steps[2].reward, hasty.steps[2].signals) == (False, 0, {"score": 0.5})


def test_the_recipe_and_the_settings(table):
    recipe = load_recipe(
        "webshop", {"env": table | {"partial_credit": True, "human_goals": True, "max_steps": 3}}
    )
    assert "No real episode" in recipe.about.not_run
    make, tasks = opened(**recipe.env)
    assert (len(tasks["train"]), len(tasks["validation"])) == (1100, 0)
    game = played(make, Task("0"), *FIND, "click[buy now]")
    assert (game.steps[-1].reward, game.success) == (5, False) and "is: a red mug" in game.instructions
    game = played(make, Task("0"), *FIND, "click[red]")
    assert (game.ending, game.steps[-1].signals) == ("turn_limit", {"score": 0})


def test_what_is_missing_is_named(table, tmp_path):
    def refused(match, **changes):
        with pytest.raises(SaltusError, match=match):
            opened(**table | changes)

    refused("run git clone", root=str(tmp_path))
    refused("all 1600 goals are held out", validation_goals=1100)
    refused("at least 0", validation_goals=-1)
    (tmp_path / "shop/web_agent_site/envs.py").write_text("import pyserini")
    refused(r"No module named 'pyserini'.*set env\.python")
    (tmp_path / "shop/web_agent_site/items.json").unlink()
    refused(r"items\.json is missing; run \./setup\.sh -d small")


@pytest.mark.slow
def test_the_recipe_makes_an_update(table, tmp_path, monkeypatch):
    monkeypatch.setattr("saltus.train.setup.VOCABULARY_EPISODES", 1)
    changes = {"env": table | {"max_steps": 2}}
    summary = train("webshop", ONE_UPDATE | changes, out=tmp_path / "run")
    assert set(summary.after.by) == {"category=kitchen"}
