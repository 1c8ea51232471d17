"""What holds for every method's folder."""

import ast
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.runs import ENVIRONMENT, metrics_of
from support.shipped import shipped
from support.small_runs import smallest

import saltus
from saltus import registry
from saltus.parts import flatten
from saltus.recipe.layers import read_method, read_tables
from saltus.recipe.load import load_recipe
from saltus.train import evolve, train
from saltus.train.folder import RunFolder

ENTRIES = registry.entries()
METHODS = {name: entry for name, entry in ENTRIES.items() if entry.is_method}
ON_ENVIRONMENTS = [name for name, entry in METHODS.items() if entry.command == "train"]
SOURCE = Path(saltus.__file__).parent


def ancestors(name):
    tables = METHODS[name].tables
    parents = {*tables["about"].get("builds_on", ()), *filter(None, [tables.get("extends")])}
    return parents.union(*map(ancestors, parents))


def provider(target):
    match = re.match(r"saltus\.methods\.(\w+)", target)
    return match and match[1]


@pytest.mark.parametrize("name", METHODS)
def test_a_method_has_a_page_a_source_and_a_worked_example(name):
    entry = METHODS[name]
    headings = re.findall("^## (.*)", entry.path.with_name("README.md").read_text("utf-8"), re.M)
    assert {"Method", "Use", "Departures", "Result"} <= set(headings)
    assert entry.tables["about"].keys() >= {"summary", "topic", "source", "try"}
    assert "def test_" in Path(__file__).with_name(f"test_{name}.py").read_text("utf-8")


def test_an_estimator_and_its_method_state_one_source():
    listed = {listing.name: listing.source for listing in saltus.credit.methods() if listing.name in METHODS}
    assert listed == {name: METHODS[name].tables["about"]["source"] for name in listed}


@pytest.mark.parametrize("name", METHODS)
def test_deleting_a_folder_breaks_only_its_descendants(name):
    folder, used = METHODS[name].path.parent, set()
    for file in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                used |= {provider(f"{node.module}.{alias.name}") for alias in node.names}
    for recipe in (entry for entry in ENTRIES.values() if entry.path.parent == folder):
        for parent in (recipe.tables.get("extends"), recipe.tables.get("demo", {}).get("extends")):
            used.add(provider(ENTRIES[parent].package) if parent in ENTRIES else None)
    if name in ON_ENVIRONMENTS:
        for stage in load_recipe(name).staged().values():
            used |= {provider(part.part.__module__) for part in stage.parts if part.name != part.default}
            used.add(provider(registry.provided("forks").get(stage.source.get("forks", {}).get("name"), "")))
        stages = read_method(METHODS[name].path, {}).get("stages", {})
        used |= {stage.get("method") for stage in stages.values()}
    assert used - {None, name} <= ancestors(name)


def test_nothing_outside_the_folders_names_a_method():
    """Other than as the string of a default, which is all that these are."""
    defaults = {"lava", "salt", "grpo", "least_certain"}
    in_core = set(registry.provided("credit")) & {"dr_grpo", "rloo"}
    ordinary_words = {"staged", "negation", "ascent", "door", "early_stop", "drift", "memo", "pivot"}
    names = METHODS.keys() - defaults - in_core - ordinary_words
    named = []
    for file in (file for file in SOURCE.rglob("*.py") if "methods" not in file.relative_to(SOURCE).parts):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Compare | ast.Match):
                texts = {item.value for item in ast.walk(node) if isinstance(item, ast.Constant)}
                named += [(file.name, text) for text in texts & names]
    assert named == []


@pytest.mark.parametrize("name", ON_ENVIRONMENTS)
def test_a_method_brings_all_its_own_tables_and_nothing_of_its_demo(name):
    method, demo = dict(flatten(read_method(METHODS[name].path, {}))), METHODS[name].tables["demo"]
    mine = {"env.name": "quiz", "method": name}
    brought = dict(flatten(read_tables(None, mine)[0]))
    assert brought == method | {"env.name": "quiz"}
    assert not {"env", "model", "eval"} & {key.partition(".")[0] for key in method}
    assert demo and shipped(name).about.method == name


@pytest.mark.integration
@pytest.mark.parametrize("name", ON_ENVIRONMENTS)
def test_one_real_update(name, tmp_path, monkeypatch):
    monkeypatch.setattr(RunFolder, "write_report", lambda folder: None)
    monkeypatch.setattr("saltus.train.setup.VOCABULARY_EPISODES", 16)
    recipe, changes = load_recipe(name), smallest(name)
    if recipe.evolve:
        assert evolve(name, changes, out=tmp_path).spent["writer"]["calls"] > 0
        return
    train(name, changes, out=tmp_path)
    last = metrics_of(tmp_path)[-1]
    assert last["stage"] == ("train" if recipe.train.updates else "warmup")
    assert last["critic_grad_norm" if recipe.critic_guides else "grad_norm"] > 0


TRIES = {name: entry.tables["about"] for name, entry in ENTRIES.items() if "about" in entry.tables}


def test_only_a_recipe_that_says_what_it_needs_has_no_try():
    assert [name for name, about in TRIES.items() if not (about.get("try") or about.get("needs"))] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, about in TRIES.items() if "try" in about])
def test_a_try_command_works_in_an_empty_folder(name, tmp_path):
    command = [sys.executable, "-m", "saltus", *shlex.split(TRIES[name]["try"])]
    offline = ENVIRONMENT | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=offline, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert list(tmp_path.rglob("recipe.toml"))
