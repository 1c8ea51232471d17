"""What the first release stored opens whole in every later one. Never make the files in format_1/ anew."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support.runs import metrics_of, refusal

from saltus import Call, Episode, Image, Parent, SaltusError, Step, logs
from saltus.adapt import UserStore, evaluate_users
from saltus.cli import main
from saltus.methods.ann.network import parse_network
from saltus.methods.sage.library import Skill, read_skills
from saltus.recipe.load import load_recipe
from saltus.rollout.played import calls_of
from saltus.train import evaluate, train
from saltus.train.display import Display
from saltus.train.evaluation import open_arena


@pytest.fixture(autouse=True)
def _stored(tmp_path, monkeypatch):
    """A copy, as the current folder. The files say /FOLDER for the place where they were written."""
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path, dirs_exist_ok=True)
    for path in (*tmp_path.rglob("*.json"), *tmp_path.rglob("*.toml")):
        path.write_text(path.read_text().replace("/FOLDER", tmp_path.as_posix()))
    monkeypatch.chdir(tmp_path)


def test_a_runs_adapter_gives_the_probabilities_that_it_gave():
    calls = calls_of(*logs.read("run/held_out/after.jsonl"))
    then = [call.logprobs[at] for call in calls for at in call.scored]
    for checkpoint in (None, "best"):
        engine = open_arena("run", {}, checkpoint, Display(False))[1].engine
        assert engine.score(calls).logprobs.tolist() == pytest.approx(then, abs=1e-4)
    untrained = open_arena("run/recipe.toml", {}, None, Display(False))[1].engine
    assert untrained.score(calls).logprobs.tolist() != pytest.approx(then, abs=1e-3)


def test_a_run_is_viewed_evaluated_compared_and_resumed(capsys):
    main(["view", "run", "--out", "report.html"])
    main(["compare", "run"])
    assert "lake" in Path("report.html").read_text() and "0.0%" in capsys.readouterr().out
    assert len(logs.read("run")) == 10 and evaluate("run").episodes == 4
    before = metrics_of(Path("run"))
    assert train("run", {"train.updates": 3}, resume=True).updates == 4
    assert metrics_of(Path("run"))[:3] == before


def test_a_recipe_still_describes_the_run_that_it_made():
    recipe = load_recipe("recipe.toml")
    assert (recipe.seed, recipe.env["size"], recipe.credit["history"], recipe.model.lora_rank) == (3, 3, 2, 2)
    assert recipe.objective.kl["weight"] == 0.1
    assert train("recipe.toml", out="new").updates == 3


def test_a_log_with_every_field():
    call = Call(
        (1, 2, 3),
        (4, 5),
        "sf",
        (-0.5, 0.0),
        "go",
        0.7,
        ((4, 5), (6, 5)),
        False,
        "planner",
        "own",
        2,
        {"entropy": (0.25, 0.0)},
    )
    seen, tools = ("look", Image(b"\x89PNG not a real one")), ({"name": "go"},)
    first = Step(seen, "north", 0.0, "s0", signals={"score": 0.5}, calls=(call,), thought="hm", tools=tools)
    cut_off = Call((1, 2, 3, 4, 5, 7), (8,), "d", cut_off=True)
    second = Step("hall é", "???", valid=False, actor="user", calls=(cut_off,), advantage=-1.0)
    known = {"system": "Be brief.", "tokenizer": "0123456789abcdef", "metadata": {"kind": ["x", 1]}}
    forked = Step("look", "south", 1.0, calls=(Call((1, 2, 3), (4, 6), "cs", (-0.5, -1.5)),))
    parent = Parent("a", "fork", 0, 0, 1)
    assert logs.read("log/episodes.jsonl") == [
        Episode("t1", (first, second), "end", "s2", "a", "g", 7, False, "turn_limit", **known),
        Episode("t1", (forked,), id="b", group="g", ending="error", error="it broke", parent=parent),
    ]


def test_skills_and_teams():
    assert read_skills(Path("skills")) == [
        Skill("double", "def double(x):\n    return 2 * x", "sums", "Double 4."),
        Skill("quadruple", "def quadruple(x):\n    return double(double(x))", "sums", "Quadruple 4."),
    ]
    assert len(parse_network(Path("teams.toml").read_text()).layers) == 2


def test_a_store_of_users():
    store = UserStore("users")
    assert [(user.id, user.items, bool(user.adapter)) for user in store.users()] == [
        ("u/2", 3, True),
        ("u1", 3, True),
    ]
    evaluate_users("users", "queries.jsonl", out="replies")
    replies = json.loads(Path("replies/adapter.json").read_text())["golds"]
    assert [reply["output"] for reply in replies] == ["YY", "N"] and store.was_deleted("gone")


def test_a_retriever_and_its_index(capsys):
    main(["retriever", "search", "retriever", "index", "the fox", "--k", "3"])
    hits = {line.split()[2]: float(line.split()[4]) for line in capsys.readouterr().out.splitlines()}
    assert hits == pytest.approx({"crow#1": 11.795, "hare#1": 11.338, "wolf#1": 11.267}, abs=0.03)


def make_newer(path):
    text, count = re.subn(r'(format(?:_version)?"? ?[:=] ?)1', r"\g<1>2", path.read_text())
    assert count
    path.write_text(text)


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("recipe.toml", "train recipe.toml"),
        ("run/recipe.toml", "eval run"),
        ("run/recipe.toml", "view run"),
        ("run/recipe.toml", "train run --resume"),
        ("run/summary.json", "eval run"),
        ("run/summary.json", "compare run"),
        ("run/checkpoints/update-000003/state.json", "train run --resume"),
        ("log/episodes.jsonl", "credit log/episodes.jsonl"),
        ("users/store.json", "personalize list users"),
        ("users/users/u1-*/user.json", "personalize list users"),
        ("retriever/retriever.json", "retriever search retriever index fox"),
        ("index/index.json", "retriever search retriever index fox"),
    ],
)
def test_a_file_from_a_newer_version_is_refused(file, command, capsys):
    make_newer(next(Path().glob(file)))
    assert re.search("format (version )?2.*; upgrade", refusal(capsys, *command.split()))


def test_so_are_skills_and_teams():
    make_newer(Path("skills/00001-double.py"))
    make_newer(teams := Path("teams.toml"))
    with pytest.raises(SaltusError, match="newer Saltus"):
        read_skills(Path("skills"))
    with pytest.raises(SaltusError, match="newer Saltus"):
        parse_network(teams.read_text())
