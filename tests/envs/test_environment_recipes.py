"""Each environment's recipe passes `check-env` and makes an update. WebShop's and AppWorld's are apart."""

import json

import pytest
from support.registered import BUNDLED
from support.runs import metrics_of
from support.third_party import ONE_UPDATE, OTHER_PYTHON

from saltus.audit import check_env
from saltus.recipe.load import load_recipe
from saltus.train import train

ROWS = {
    "math": {"question": "Two and two?", "answer": "4"},
    "code": {
        "prompt": "Double it.",
        "tests": "assert double(2) == 4",
        "solution": "double = lambda n: 2 * n",
    },
    "search": {"question": "Who built it?", "answer": "Ada", "paragraphs": [{"text": "Ada built the mill."}]},
}
# Settings that say where things are, or shorten the game. A fixture's name stands for its value.
SETTINGS = {
    "sokoban": {},
    "shop": {},
    **{name: {} for name in ROWS},
    "gymnasium": {"seeds": 50},
    "textworld": {"games": 1, "objects": 3, "max_steps": 3, "cache": "textworld_cache"},
    "textworld_express": {},
    "scienceworld": {"max_steps": 2},
    "gem": {"python": OTHER_PYTHON},
    "textarena": {},
    "openenv": {"url": "openenv_url", "max_steps": 3},
    "alfworld": {"root": "alfworld_data", "max_steps": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_a_recipe_is_sound_and_makes_an_update(name, tmp_path, monkeypatch, request):
    monkeypatch.setattr("saltus.train.setup.VOCABULARY_EPISODES", 2)
    env = {
        key: str(request.getfixturevalue(value)) if str(value).startswith(f"{name}_") else value
        for key, value in SETTINGS[name].items()
    }
    if row := ROWS.get(name):
        text = next(iter(row))
        rows = [
            row | {text: f"{row[text]} {n}", "split": s} for n, s in enumerate(["train", "train", "test"])
        ]
        (file := tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
        env["file"] = str(file)
    changes = {f"env.{key}": value for key, value in env.items()}
    checkup = check_env(str(BUNDLED[name]), changes, tasks=2, attempts=2)
    assert not checkup.faults, str(checkup)
    assert {"replay", "sharing"} <= {f.check for f in checkup.findings if f.level == "ok"}, str(checkup)
    changes["warmup.updates"] = min(1, load_recipe(name, changes).warmup.updates)
    summary = train(name, ONE_UPDATE | changes, out=tmp_path / "run")
    assert summary.after.episodes == 1 and metrics_of(tmp_path / "run")[-1]["episodes"] == 2
