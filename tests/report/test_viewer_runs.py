"""The report of a run, which may be unfinished, damaged or a stranger's."""

import json
import shutil
import subprocess
import sys
import tomllib

import pytest
import tomli_w
from support.runs import QUICK, metrics_of, refusal
from test_viewer_cases import data_of

from saltus import logs
from saltus.cli import main
from saltus.report import view
from saltus.train import folder, train


def quick_run(path, changes=None):
    (recipe := path.with_suffix(".toml")).write_text(QUICK)
    return train(recipe, changes, out=path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs") / "doors"
    quick_run(path, {"credit.method": "gigpo", "credit.gamma": 0.5})
    return path


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "doors")


def viewed(*runs, **options):
    view(out := runs[0].parent / "again.html", runs=runs, **options)
    return data_of(out)


def set_credit(run, **table):
    recipe = tomllib.loads((run / "recipe.toml").read_text())
    (run / "recipe.toml").write_text(tomli_w.dumps(recipe | {"credit": table}))


def first_call(data):
    return data["groups"][19]["episodes"][0]["more"][0]["calls"][0]


def test_a_run_leaves_its_report(trained):
    data = data_of(trained / "report.html")
    curves = dict(data["runs"][0]["curves"])
    points = [[row["update"], row["success"]] for row in metrics_of(trained)]
    assert (curves["teacher success"], curves["success"]) == (points[:2], points[2:])
    assert [update for update, _ in curves["validation success"]] == [5, 8]
    assert len(data["runs"][0]["tests"]) == 3 and data["runs"][0]["warmup"] == 2
    assert [method["name"] for method in data["methods"]] == [
        "as trained",
        "gigpo",
        "salt",
        "bellman",
        "grpo",
    ]
    assert data["methods"][1]["settings"]["gamma"] == 0.5 and data["notes"] == []


def test_the_runs_method_gives_the_stored_advantages_again(trained):
    groups = data_of(trained / "report.html")["groups"][8:20]
    credits = [episode["credit"] for group in groups for episode in group["episodes"]]
    assert len(credits) == 48 and any(any(credit[0]["advantages"]) for credit in credits)
    assert all(credit[0]["advantages"] == credit[1]["advantages"] for credit in credits)


def test_tokens_are_spelled_only_with_the_runs_own_tokenizer(run):
    data = viewed(run)
    call = first_call(data)
    assert data["texts"][call["tokens"][0]] == data["texts"][call["text"]] and call["origins"] == "sf"
    tokenizer = json.loads((path := run / "model/tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["left"], vocabulary["right"] = vocabulary["right"], vocabulary["left"]
    path.write_text(json.dumps(tokenizer))
    data = viewed(run)
    assert "tokens" not in first_call(data) and "not decoded" in data["notes"][0]


def test_redaction_covers_tokens_and_the_recipe(run):
    assert "hall" in viewed(run)["texts"]
    data = viewed(run, redact=["hall|[dD]oors"])
    assert "tokens" not in first_call(data)
    assert "hall" not in json.dumps(data) and "oors" not in json.dumps(data)


def test_a_method_of_the_runs_own_is_shown_as_trained(run):
    set_credit(run, method="./theirs.py:f")
    data = viewed(run)
    assert data["methods"][0]["name"] == "as trained" and "runs no code" in data["notes"][0]


@pytest.mark.parametrize(
    ("keys", "shown"),
    [
        ("tools, masks", "tools, masks"),
        (["observation"], "observation"),
        ("tools,embeddings", None),
        ([{"name": "embeddings", "encoder": "./theirs.py:f"}], None),
    ],
)
def test_a_runs_keys_apply_if_they_load_nothing(run, keys, shown):
    set_credit(run, method="gigpo", keys=keys)
    data = viewed(run)
    assert data["methods"][1]["settings"].get("keys") == shown
    assert any("runs no code" in note for note in data["notes"]) == (shown is None)


def test_two_runs_keep_their_groups_and_methods_apart(run, tmp_path):
    other = shutil.copytree(run, tmp_path / "other/doors")
    set_credit(other, method="gigpo", gamma=0.1)
    data = viewed(run, other)
    assert len(data["groups"]) == 2 * len(viewed(run)["groups"])
    assert [method["name"] for method in data["methods"][1:3]] == ["gigpo", "gigpo (other/doors)"]


def test_a_run_that_was_killed_still_shows(run):
    shutil.rmtree(run / "model")
    (run / "summary.json").unlink()
    (run / "episodes/update-000001.jsonl").unlink()
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"update": 9, "loss": NaN}\n{"update": 10, "succ')
    data = viewed(run)
    assert dict(data["runs"][0]["curves"])["loss"][-1] == [9, None] and "tokens" in first_call(data)
    assert data["runs"][0]["status"]["state"] == "stopped" and "cut short" in " ".join(data["notes"])
    assert [test["name"] for test in data["runs"][0]["tests"]] == ["Before training", "After warm-up"]


def test_diagnose_keeps_runs_tests_and_teachers_apart(run, tmp_path, capsys):
    other = shutil.copytree(run, tmp_path / "other")
    main(["diagnose", str(run), str(other), "--json", "--success-at", "1"])
    first = json.loads(capsys.readouterr().out)
    sizes = {"training": 48, "test-before": 4, "test-warmup": 4, "test-after": 4, "teacher": 8}
    assert [(part["run"], part["phase"], part["episodes"]) for part in (first, *first["others"])] == [
        (name, *size) for name in ("doors", "other") for size in sizes.items()
    ]
    main(["diagnose", str(run), "--where", "update=2"])
    assert capsys.readouterr().out.startswith("== doors, teacher: success")


def test_tests_are_shown_but_never_credited_or_read_as_the_runs_log(run):
    data = viewed(run)
    phases = [cohort["diagnosis"]["phase"] for cohort in data["cohorts"]]
    episodes = [episode for group in data["groups"] for episode in group["episodes"]]
    assert [any(e["credit"]) for e in episodes] == [
        not phases[e["cohort"]].startswith("test") for e in episodes
    ]
    assert len(episodes) == 68 and {episode.task_id.split()[0] for episode in logs.read(run)} == {"train"}


def test_a_run_that_imitates_a_log_does_not_claim_the_logs_success(trained, tmp_path):
    log, changes = trained / "episodes/update-000008.jsonl", {"warmup.updates": 0, "train.updates": 1}
    quick_run(run := tmp_path / "copy", changes | {"method": "sft", "source.file": str(log)})
    data = data_of(run / "report.html")
    assert {"success", "teacher success"} & dict(data["runs"][0]["curves"]).keys() == {"teacher success"}
    assert [cohort["diagnosis"]["phase"] for cohort in data["cohorts"]] == [
        "test-before",
        "test-after",
        "teacher",
    ]


@pytest.mark.parametrize("name", ["recipe.toml", "metrics.jsonl", "summary.json"])
def test_a_damaged_file_is_named(run, tmp_path, capsys, name):
    (run / name).write_text("[1]\n" if "json" in name else "[credit")
    assert f"{run / name}" in refusal(capsys, "view", run, "--out", tmp_path / "out.html")


def test_a_failed_report_does_not_lose_the_run(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(folder, "view", lambda *_, **__: 1 / 0)
    summary = quick_run(run := tmp_path / "run", {"train.updates": 1})
    assert summary.updates == 3 and (run / "summary.json").exists()
    assert "ZeroDivisionError" in caplog.text and f"saltus view {run}" in caplog.text


def test_viewing_a_run_needs_no_torch(trained, tmp_path):
    code = "import sys; from saltus.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, "view", trained], cwd=tmp_path, check=True)
    assert "tokens" in first_call(data_of(tmp_path / "report.html"))
