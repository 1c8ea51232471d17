import importlib
import re
from pathlib import Path

import pytest
from support.games import calls_of, play
from support.models import make_engine
from support.runs import QUICK, metrics_of
from support.scripted import models, run

from saltus.adapt.recipe import Steps, read_recipe
from saltus.adapt.retriever.recipe import RetrieverRecipe
from saltus.adapt.unlearning.recipe import UnlearningRecipe
from saltus.adapt.users.recipe import UsersRecipe
from saltus.bundled import FOR_COMMANDS
from saltus.credit import methods
from saltus.endpoint import EndpointSettings
from saltus.rollout.teams.network import parse_network
from saltus.train import train
from saltus.train.keys import known_keys

ROOT = Path(__file__).parents[1]


def test_every_guarantee_has_a_test():
    listed = set(re.findall(r"^(\d+)\. ", (ROOT / "docs/guarantees.md").read_text(), re.MULTILINE))
    marks = [
        re.findall(r"mark\.pitfall\(([\d, ]+)\)", path.read_text()) for path in ROOT.glob("tests/**/*.py")
    ]
    assert listed == {number for found in marks for mark in found for number in mark.split(", ")}


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_the_manuals_agent_plays():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.DOTALL)[1], names)
    [episode] = play(make_engine(), agent=names["plan_first"])
    assert episode.success and [call.role for call in calls_of(episode)] == ["planner", *["policy"] * 3]


def test_the_api_page_lists_the_public_names():
    rows = re.findall(r"^\| `(saltus[.\w]*)` \| (.*?) \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert len(rows) == 15
    for package, names in rows:
        assert re.findall(r"`(\w+)`", names) == importlib.import_module(package).__all__


def test_the_manuals_signal_and_estimator_train(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/signals.md").read_text(), re.DOTALL)[1]
    (mine := tmp_path / "mine.py").write_text(code)
    changes = {"signals.polite.name": f"{mine}:polite", "credit.method": f"{mine}:courteous", "eval.tasks": 2}
    train(
        "quiz",
        changes | {"model.name": "tiny", "warmup.updates": 0, "train.updates": 1},
        out=tmp_path / "run",
    )
    assert 0 <= metrics_of(tmp_path / "run")[0]["signal_polite"] <= 1


def test_the_manuals_teams_and_method_work(tmp_path):
    teams = re.search(r"```toml\n(.*?)```", (ROOT / "docs/teams.md").read_text(), re.DOTALL)[1]
    assert [len(wave) for wave in parse_network(teams).layers[1].best.waves()] == [1, 1]
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/evolve.md").read_text(), re.DOTALL)[1]
    (mine := tmp_path / "mine.py").write_text(code)
    method = {"method": f"{mine}:Reminders", "reminders": ["alpha", "um", "beta"]}
    with models() as (changes, _, _):
        run(tmp_path / "run", changes | {"evolve": method})
    assert (tmp_path / "run/instruction.txt").read_text() == "Go. alpha beta\n"


def test_the_manuals_source_trains(tmp_path):
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)[1]
    (mine := tmp_path / "mine.py").write_text(code)
    (recipe := tmp_path / "quick.toml").write_text(QUICK)
    changes = {
        "source.name": f"{mine}:Unsolved",
        "warmup.updates": 0,
        "rollout": {"tasks": 6, "group_size": 1},
    }
    train(recipe, changes | {"train.updates": 2}, out=tmp_path / "run")
    first, second = metrics_of(tmp_path / "run")
    assert second["episodes"] == 6 - first["solved"] < 6


def test_the_manual_gives_each_method_its_source():
    rows = re.findall(r"^\| `(\w+)` \|.* \| (\w+) \|$", (ROOT / "docs/credit.md").read_text(), re.MULTILINE)
    assert {(method.name, method.source) for method in methods()} <= set(rows)


@pytest.mark.parametrize(
    ("kind", "folder"),
    [(RetrieverRecipe, "retriever"), (UsersRecipe, "personalize"), (UnlearningRecipe, "unlearn")],
)
def test_a_commands_recipes_load_and_its_page_has_every_key(kind, folder):
    assert [read_recipe(kind, name, {}) for name, path in FOR_COMMANDS.items() if path.parent.name == folder]
    listed = set(re.findall(r"`([\w.]+)[` ]", (ROOT / f"docs/{folder}.md").read_text()))
    elsewhere = {*Steps.model_fields, *EndpointSettings.model_fields, "format", "command"}
    for key in set(known_keys(kind)) - listed:
        assert key.rpartition(".")[2] in elsewhere or key.startswith(("about.", "model.", "engine.")), key
