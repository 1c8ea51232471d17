"""No command overwrites what is the user's, and none that is unfinished looks finished."""

import io
import os
import random
import shutil
import stat
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support.papers import MILL, files_in
from support.runs import contents, metrics_of, refusal

from saltus import SaltusError
from saltus.cli import main
from saltus.recipe.load import load_recipe
from saltus.train import evaluate, train

STORED = Path(__file__).parents[1] / "contract/format_1"
SMALL = {"model.name": "tiny-16x1", "warmup.updates": 0, "train.updates": 1, "eval.tasks": 2}
SMALL |= {"rollout.tasks": 2, "rollout.group_size": 2}
SETS = " ".join(f"--set {key}={value}" for key, value in SMALL.items())
TO_A_FILE = (
    "eval run --set eval.tasks=1",
    "credit run",
    "view run",
    "diagnose run",
    "curate questions.jsonl --corpus report.txt --top 0",
    "retriever eval bm25 beir",
    "retriever search retriever index fox",
)
RESUMABLE = (
    f"train lake {SETS}",
    f"evolve polca {SETS}",
    "retriever train csplade --data beir --set data.split=test --set model.name=tiny",
    "personalize train oppu --users users.jsonl --set model.name=tiny",
    "unlearn base --forget forget.csv --keep keep.csv",
)
TO_A_FOLDER = (
    *RESUMABLE,
    *(f"{command} --resume" for command in RESUMABLE),
    "compare run",
    "retriever index retriever corpus.jsonl",
    "personalize eval users queries.jsonl",
    "personalize export users u1",
)
# What people and other programs keep under the names that Saltus uses.
THEIRS = {
    "metrics.jsonl": '{"step": 1, "loss": 0.5}\n',
    "recipe.toml": 'format = 1\nextends = "lake"\n',
    "report.html": "<!doctype html>\n<p>Mine",
    "summary.json": '{"best": 3}',
    "episodes/update-000001.jsonl": '{"task_id": "t", "steps": []}\n',
    "by-hand.jsonl": '{"format_version": 1, "task_id": "t", "steps": []}\n',
    "model/model.safetensors": "weights",
    "comparison.json": '{"rows": []}',
    "comparison.svg": "<svg/>",
    "index.json": "{}",
    "run.trec": "q1 Q0 fox#1 1 2.5 anserini\n",
    "problems.csv": "name,count\nloop,3\n",
    ".download.partial": "half",
}


@pytest.fixture(autouse=True)
def _stored(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    for path in (*tmp_path.rglob("*.json"), *tmp_path.rglob("*.toml")):
        path.write_text(path.read_text().replace("/FOLDER", tmp_path.as_posix()))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    files_in(tmp_path, [MILL])
    Path("beir/qrels").mkdir(parents=True)
    shutil.copy("corpus.jsonl", "beir")
    Path("beir/queries.jsonl").write_text('{"_id": "q1", "text": "fox"}\n')
    Path("beir/qrels/test.tsv").write_text("q1\tfox#1\t1\n")
    Path("forget.csv").write_text("question,answer\nspy,code\n")
    Path("keep.csv").write_text("question,answer\n" + "".join(f"cook {n},dish\n" for n in range(6)))


def theirs(folder, names):
    for name in names:
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(THEIRS[name])
    return Path(folder)


def changed(before):
    now = contents(Path())
    return [name for name, data in before.items() if now.get(name) != data]


@pytest.mark.integration
@pytest.mark.parametrize("command", TO_A_FILE)
def test_a_file_replaces_only_an_earlier_one_of_its_kind(command, capsys):
    draw = random.Random(command)
    theirs("mine", THEIRS)
    Path("link").symlink_to(draw.choice(["corpus.jsonl", "mine/report.html"]))
    before = contents(Path())
    stored = [name for name in sorted(before) if not name.startswith(("mine/", "log/"))]
    inside = ["run/held_out/after.jsonl", "run/episodes/update-000001.jsonl", "beir/qrels/test.tsv"]
    for out in [*(f"mine/{name}" for name in THEIRS), *inside, *draw.sample(stored, 12), "link", "mine"]:
        if before.get(out) != b"":
            assert "--out" in refusal(capsys, *command.split(), "--out", out), out
    assert not changed(before)
    for _ in range(1 if command.startswith("curate") else 2):
        main([*command.split(), "--out", "new/result"])
    assert Path("new/result").stat().st_size and not changed(before)
    for other in (other for other in TO_A_FILE if other.split()[0] != command.split()[0]):
        capsys.readouterr()
        assert "--out" in refusal(capsys, *other.split(), "--out", "new/result"), other


@pytest.mark.integration
@pytest.mark.parametrize("command", TO_A_FOLDER)
def test_a_folder_of_the_users_is_left_as_it_is(command, capsys):
    draw = random.Random(command)
    kinds = [["metrics.jsonl"], ["metrics.jsonl", "recipe.toml"], list(THEIRS)]
    kinds += [draw.sample(sorted(THEIRS), draw.randint(1, 4)) for _ in range(5)]
    folders = [theirs(f"mine{at}", names) for at, names in enumerate(kinds)]
    shutil.copy("run/recipe.toml", copied := theirs("copied", ["metrics.jsonl"]))
    before = contents(Path())
    for out in [*folders, copied, "run", "beir", "corpus.jsonl", "."]:
        with suppress(SystemExit):
            main([*command.split(), "--out", str(out)])
        if (said := capsys.readouterr().err) and out in folders and not command.startswith("compare"):
            assert "--out" in said.splitlines()[-1] and "add --resume" not in said, out
    assert not changed(before)


def test_an_output_is_never_an_input_of_its_own_kind(capsys):
    main(["retriever", "eval", "bm25", "beir", "--out", "ranking"])
    evaluate("run", split="train", out="demos.jsonl")
    capsys.readouterr()
    for command in (
        "retriever eval ranking beir --out ranking",
        "eval run --set warmup.teacher=demos.jsonl --set warmup.updates=1 --out demos.jsonl",
    ):
        assert "one of the inputs" in refusal(capsys, *command.split())


def test_what_the_user_put_into_a_run_outlives_a_resume():
    added = ["adapter/README.md", "adapter/gguf/q4.gguf", "images/plot.png", "episodes/update-notes.jsonl"]
    for name in [*added, ".notes.partial"]:
        (path := Path("run", name)).parent.mkdir(exist_ok=True)
        path.write_text("")
    train("run", {"train.updates": 3}, resume=True)
    assert all(Path("run", name).exists() for name in [*added, ".notes.partial"])


@pytest.mark.parametrize("mask", [0o022, 0o007, 0o077])
def test_files_follow_the_umask(mask):
    before = os.umask(mask)
    try:
        train("lake", SMALL, out="new")
        main(["personalize", "export", "users", "u1", "--out", "new/exported"])
    finally:
        os.umask(before)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in Path("new").rglob("[!.]*") if path.is_file()}
    assert modes == {0o666 & ~mask}


def test_a_replaced_file_keeps_its_mode():
    main(["view", "run"])
    Path("report.html").chmod(0o600)
    main(["view", "run"])
    assert stat.S_IMODE(Path("report.html").stat().st_mode) == 0o600


def test_a_closed_pipe_is_no_success(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with io.TextIOWrapper(io.FileIO(writer, "w")) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        with pytest.raises(SystemExit, match="141"):
            main(["credit", "run"])


def quitting(episodes, context):
    sys.exit()


def test_nor_is_an_exit_from_the_users_code(capsys):
    method = f"--set=credit.method={Path(__file__).stem}:quitting"
    assert "did not finish" in refusal(capsys, "train", "lake", *SETS.split(), method)
    main(["--version"])
    main(["train", "--help"])


def test_a_run_wins_over_a_recipe_of_its_name(capsys):
    Path("run").rename("grpo")
    assert evaluate("grpo") == evaluate("./grpo") and load_recipe("grpo").seed == 3
    assert train("grpo", {"train.updates": 3}, resume=True).updates == len(metrics_of(Path("grpo"))) == 4
    Path("mine.toml").write_text('extends = "grpo"')
    assert load_recipe("mine.toml").seed == load_recipe("lake", {"method": "grpo"}).seed == 0
    Path("quiz").mkdir()
    assert load_recipe("quiz").env["name"] == "quiz"


def test_but_its_name_alone_runs_no_strangers_code():
    recipe = Path("run").rename("quiz") / "recipe.toml"
    recipe.write_text(recipe.read_text().replace('name = "lake"', 'name = "./theirs.py:Game"'))
    Path("quiz/theirs.py").write_text("open('ran', 'w')")
    with pytest.raises(SaltusError, match=r"give it as \./quiz"):
        train("quiz")
    assert not Path("ran").exists()
