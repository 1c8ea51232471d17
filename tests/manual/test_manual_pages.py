"""The pages say what the code does, and their examples do what the pages say."""

import ast
import re
import runpy
import tomllib

import pytest
from manual import reference
from manual.exceptions import NOT_PUBLIC
from manual.pages import PAGES, PATHS, ROOT, pieces, prose, saved
from support.games import calls_of, play
from support.models import make_engine
from support.registered import BUNDLED, FOR_COMMANDS
from support.runs import QUICK, metrics_of
from support.scripted import models, run

from saltus import Episode, SaltusError, Step, registry
from saltus.adapt.recipe import read_recipe
from saltus.credit import assign, methods
from saltus.logs import read
from saltus.recipe.keys import known_keys
from saltus.recipe.schema import Settings
from saltus.report import catalogue
from saltus.train import train

SMALL = {"warmup.updates": 0, "train.updates": 1}


def example(folder, file):
    """Save a file of the page on writing a method, and return its path."""
    (folder / file).write_text(saved("extending", file))
    return folder / file


def quick(folder, changes):
    (folder / "quick.toml").write_text(QUICK)
    train(folder / "quick.toml", SMALL | changes, out=folder / "run")
    return metrics_of(folder / "run")


def test_every_guarantee_has_a_test():
    listed = set(re.findall(r"^(\d+)\. ", (ROOT / "tests/GUARANTEES.md").read_text(), re.MULTILINE))
    marks = [
        re.findall(r"mark\.pitfall\(([\d, ]+)\)", path.read_text()) for path in ROOT.glob("tests/**/*.py")
    ]
    assert listed == {number for in_file in marks for mark in in_file for number in mark.split(", ")}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    page_at = {path: name for name, path in PATHS.items()}
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        path = (PATHS[page].parent / target).resolve() if target else PATHS[page]
        assert path.exists(), target
        assert not anchor or anchor in anchors(page_at[path]), f"{target}#{anchor}"


def test_every_page_is_listed():
    listed = re.findall(r"\(docs/([\w/-]+)\.md", PAGES["README"])
    listed += [f"reference/{page}" for page in re.findall(r"\(([\w-]+)\.md", PAGES["reference/README"])]
    assert PAGES.keys() - set(listed) == {"README", "benchmarks"}


def test_the_pages_that_the_source_names_exist():
    files = [path for kind in ("py", "toml", "md") for path in ROOT.glob(f"src/**/*.{kind}")]
    files += [*ROOT.glob("examples/**/*.toml"), ROOT / "CHANGELOG.md", ROOT / "pyproject.toml"]
    named = {
        (path.relative_to(ROOT).as_posix(), page)
        for path in files
        for page in re.findall(r"docs/([\w/-]+)\.md", path.read_text("utf-8"))
    }
    assert named and sorted(f"{path}: {page}" for path, page in named if page not in PAGES) == []


@pytest.mark.parametrize("page", reference.PAGES)
def test_a_generated_page_is_current(page):
    is_current = PAGES[f"reference/{page}"] == reference.text(page)
    assert is_current, "run python tests/manual/reference.py"


@pytest.mark.parametrize("recipe", [Settings, *reference.OTHER_RECIPES.values()])
def test_the_reference_has_every_key(recipe):
    assert [key for key in known_keys(recipe) if f"\n| `{key}` |" not in PAGES["reference/keys"]] == []


@pytest.mark.parametrize(("command", "recipe"), reference.OTHER_RECIPES.items())
def test_the_listed_recipes_of_a_command_load(command, recipe):
    assert [read_recipe(recipe, row.name, {}) for row in catalogue.rows() if row.command == command]


def test_a_key_is_described_by_its_fields_docstring():
    assert re.search(r"\| `warmup\.teacher` \| `\"random\"` \| .*`expert`", PAGES["reference/keys"])


def test_the_picture_is_current_and_has_the_tables_figures():
    script = runpy.run_path(str(ROOT / "benchmarks/alfworld_figure.py"))
    assert script["PICTURE"].read_text("utf-8") == script["picture"]()
    figures = [f"{success}%" for rates in script["success_rates"]().values() for _, success in rates]
    assert re.findall(r"[\d.]+%", re.search(r"!\[(.*)\]", PAGES["README"])[1]) == figures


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
    exec(saved("extending", "agent.py"), names)
    [episode] = play(make_engine(), agent=names["plan_first"])
    assert episode.success and [call.role for call in calls_of(episode)] == ["planner", *["policy"] * 3]


def test_the_manuals_signal_and_estimator_train(tmp_path):
    file = example(tmp_path, "polite.py")
    changes = {"signals.polite.name": f"{file}:polite", "credit.method": f"{file}:courteous", "eval.tasks": 2}
    train("quiz", changes | SMALL | {"model.name": "tiny", "rollout.tasks": 2}, out=tmp_path / "run")
    assert 0 <= metrics_of(tmp_path / "run")[0]["signal_polite"] <= 1


def test_the_manuals_estimator_favours_late_steps(tmp_path):
    won, lost = [Step("a", "x", 0), Step("b", "y", 1)], [Step("a", "z", 0)]
    group = [Episode(task_id="t", steps=steps) for steps in (won, lost)]
    credited = assign(group, f"{example(tmp_path, 'mine.py')}:late", gamma=0.5)
    assert [[step.advantage for step in episode.steps] for episode in credited] == [[0.25, 0.5], [-0.5]]


def test_the_manuals_rule_forks_halfway(tmp_path):
    rule = {"source.name": "branching", "source.forks.name": f"{example(tmp_path, 'forks.py')}:halfway"}
    quick(tmp_path, rule)
    episodes = {episode.id: episode for episode in read(tmp_path / "run")}
    forks = [episode.fork for episode in episodes.values() if episode.fork]
    assert len(forks) == len(episodes) // 2
    assert all(fork.step == len(episodes[fork.episode].steps) // 2 for fork in forks)


def test_the_manuals_critic_learns_its_target(tmp_path):
    critic = {"critic.name": f"{example(tmp_path, 'critic.py')}:MonteCarlo", "credit.method": "gae"}
    losses = []
    for scale in (1, 100):
        (tmp_path / str(scale)).mkdir()
        [metrics] = quick(tmp_path / str(scale), critic | {"critic.scale": scale, "deterministic": True})
        losses.append(metrics["critic_loss"])
    assert losses[1] > 100 * losses[0] > 0


def test_the_manuals_prompt_optimiser_keeps_what_helps(tmp_path):
    method = {
        "method": f"{example(tmp_path, 'reminders.py')}:Reminders",
        "reminders": ["alpha", "um", "beta"],
    }
    with models() as (changes, _, _):
        run(tmp_path / "run", changes | {"evolve": method})
    assert (tmp_path / "run/instruction.txt").read_text() == "Go. alpha beta\n"


def test_the_manuals_source_skips_solved_tasks(tmp_path):
    source = {"source.name": f"{example(tmp_path, 'curriculum.py')}:Unsolved"}
    first, second = quick(tmp_path, source | {"rollout": {"tasks": 6, "group_size": 1}, "train.updates": 2})
    assert second["episodes"] == 6 - first["solved"] < 6


@pytest.mark.parametrize(("size", "why"), [(1, "several episodes"), (3, "an even rollout.group_size")])
def test_the_manuals_declaration_refuses_a_recipe(size, why, tmp_path):
    [code] = [piece.text for piece in pieces("extending") if "def halves" in piece.text]
    (tmp_path / "halves.py").write_text(code)
    with pytest.raises(SaltusError, match=why):
        quick(tmp_path, {"select.name": f"{tmp_path}/halves.py:halves", "rollout.group_size": size})


def test_each_method_is_listed_once():
    listed = re.findall(r"^\| \[?`(\w+)`", PAGES["reference/methods"], re.MULTILINE)
    expected = {name for name, entry in registry.entries().items() if entry.is_method}
    assert len(listed) == len(set(listed)) and expected | {row.name for row in methods()} <= set(listed)


def test_a_listed_command_is_the_one_that_takes_the_recipe():
    def command(name):
        recipe = tomllib.loads((BUNDLED | FOR_COMMANDS)[name].read_text("utf-8"))
        inherited = command(recipe["extends"]) if "extends" in recipe else "train"
        return "evolve" if "evolve" in recipe else recipe.get("command", inherited)

    for row in catalogue.rows():
        assert row.command == (command(row.name) if row.name in BUNDLED | FOR_COMMANDS else None), row.name
