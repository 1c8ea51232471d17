"""The pages say what the code does, and their examples do what the pages say."""

import ast
import re
import tomllib

import pytest
from manual import methods_page
from manual.exceptions import NOT_PUBLIC
from manual.pages import PAGES, ROOT, pieces, prose, saved
from support.games import calls_of, play
from support.models import make_engine
from support.registered import BUNDLED, FOR_COMMANDS, described
from support.runs import QUICK, metrics_of
from support.scripted import models, run

from saltus.adapt.recipe import OptimizerSettings, read_recipe
from saltus.adapt.retriever.recipe import RetrieverRecipe
from saltus.adapt.unlearning.recipe import UnlearningRecipe
from saltus.adapt.users.recipe import UsersRecipe
from saltus.credit import methods
from saltus.endpoint import EndpointSettings
from saltus.methods.ann.network import parse_network
from saltus.recipe.keys import known_keys
from saltus.train import train


def test_every_guarantee_has_a_test():
    listed = set(re.findall(r"^(\d+)\. ", (ROOT / "docs/guarantees.md").read_text(), re.MULTILINE))
    marks = [
        re.findall(r"mark\.pitfall\(([\d, ]+)\)", path.read_text()) for path in ROOT.glob("tests/**/*.py")
    ]
    assert listed == {number for found in marks for mark in found for number in mark.split(", ")}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in PAGES:
        folder = ROOT if page == "README" else ROOT / "docs"
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            assert (folder / target).exists(), (page, target)
            assert not anchor or anchor in anchors((folder / target).stem if target else page), (page, anchor)


def test_the_readme_lists_every_page():
    assert PAGES.keys() - set(re.findall(r"\(docs/([\w-]+)\.md", PAGES["README"])) == {"README"}


def test_the_pages_that_the_source_names_exist():
    files = [path for kind in ("py", "toml") for path in ROOT.glob(f"src/**/*.{kind}")]
    named = {page for path in files for page in re.findall(r"docs/([\w-]+)\.md", path.read_text("utf-8"))}
    assert named and named <= PAGES.keys()


def test_examples_import_public_names():
    rows = re.findall(r"^\| `(saltus[.\w]*)` \| (.*?) \|", PAGES["api"], re.MULTILINE)
    public = {f"{package}.{name}" for package, names in rows for name in re.findall(r"`(\w+)`", names)}
    trees = [ast.parse(piece.text) for page in PAGES for piece in pieces(page) if piece.language == "python"]
    imported = {
        f"{node.module}.{alias.name}"
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and re.match(r"saltus(?!.*\.(trl|verl)$)", node.module)
        for alias in node.names
    }
    assert imported - public == NOT_PUBLIC


def test_the_manuals_agent_plays():
    names = {}
    exec(saved("agents", "agent.py"), names)
    [episode] = play(make_engine(), agent=names["plan_first"])
    assert episode.success and [call.role for call in calls_of(episode)] == ["planner", *["policy"] * 3]


def test_the_manuals_signal_and_estimator_train(tmp_path):
    code = saved("signals", "mine.py")
    (mine := tmp_path / "mine.py").write_text(code)
    changes = {"signals.polite.name": f"{mine}:polite", "credit.method": f"{mine}:courteous", "eval.tasks": 2}
    train(
        "quiz",
        changes | {"model.name": "tiny", "warmup.updates": 0, "train.updates": 1},
        out=tmp_path / "run",
    )
    assert 0 <= metrics_of(tmp_path / "run")[0]["signal_polite"] <= 1


def test_the_manuals_teams_and_method_work(tmp_path):
    teams = saved("evolve", "teams.toml")
    assert [len(wave) for wave in parse_network(teams).layers[1].best.waves()] == [1, 1]
    code = saved("evolve", "mine.py")
    (mine := tmp_path / "mine.py").write_text(code)
    method = {"method": f"{mine}:Reminders", "reminders": ["alpha", "um", "beta"]}
    with models() as (changes, _, _):
        run(tmp_path / "run", changes | {"evolve": method})
    assert (tmp_path / "run/instruction.txt").read_text() == "Go. alpha beta\n"


def test_the_manuals_source_trains(tmp_path):
    code = saved("recipes", "mine.py")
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


def test_the_page_of_methods_is_fresh():
    assert PAGES["methods"] == methods_page.text(), "run python tests/manual/methods_page.py"


def test_each_method_is_listed_once_and_is_on_its_page():
    entries, recipes = methods_page.entries(), described()
    assert sorted(entry["name"] for entry in entries) == sorted({*recipes, *(own.name for own in methods())})
    for entry in entries:
        page = (ROOT / entry["page"]).read_text("utf-8").lower()
        assert entry["kind"] == "variant" or re.search(rf"\b{entry['name']}\b", page), entry["name"]
    for own in methods():
        assert f"\n| `{own.name}` | " in PAGES["credit"]
        assert recipes.get(own.name, {}).get("source", own.source) == own.source


def test_a_listed_command_is_the_one_that_takes_the_recipe():
    def command(name):
        recipe = tomllib.loads((BUNDLED | FOR_COMMANDS)[name].read_text("utf-8"))
        inherited = command(recipe["extends"]) if "extends" in recipe else "train"
        return "evolve" if "evolve" in recipe else recipe.get("command", inherited)

    for entry in methods_page.entries():
        name = entry["name"]
        assert entry["command"] == (command(name) if name in BUNDLED | FOR_COMMANDS else None), name


@pytest.mark.parametrize(
    ("kind", "folder"),
    [(RetrieverRecipe, "retriever"), (UsersRecipe, "personalize"), (UnlearningRecipe, "unlearn")],
)
def test_a_commands_recipes_load_and_its_page_has_every_key(kind, folder):
    assert [read_recipe(kind, name, {}) for name, path in FOR_COMMANDS.items() if path.parent.name == folder]
    listed = set(re.findall(r"`([\w.]+)[` ]", (ROOT / f"docs/{folder}.md").read_text()))
    elsewhere = {*OptimizerSettings.model_fields, *EndpointSettings.model_fields, "format", "command"}
    for key in set(known_keys(kind)) - listed:
        assert key.rpartition(".")[2] in elsewhere or key.startswith(("about.", "model.", "engine.")), key
