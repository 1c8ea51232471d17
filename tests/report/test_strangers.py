"""What `view`, `credit` and `diagnose` have in common: files that others wrote, and where output goes."""

import errno
import importlib
import json
import os
import sys
import tempfile
from dataclasses import replace

import pytest
import tomli_w
from support.runs import refusal
from test_viewer_cases import data_of

from saltus import Call, Episode, Step, logs
from saltus.cli import main
from saltus.credit import assign, methods
from saltus.logs import inputs, spool
from saltus.recipe.schema import FORMAT
from saltus.report import diagnose, view

every_command = pytest.mark.parametrize("command", ["view", "credit", "diagnose"])


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calls = (Call((1,), (2,), "s", role="worker"),)
    episodes = [Episode("t", (Step("hall", go, float(go == "n"), calls=calls),), "out") for go in "ns"]
    logs.write((run := tmp_path / "run") / "episodes/update-000001.jsonl", episodes)
    (run / "metrics.jsonl").write_text('{"update": 1}\n')
    (run / "recipe.toml").write_text(tomli_w.dumps({"format": FORMAT, "credit": {"method": "grpo"}}))
    return run


def tables_that_name(code):
    """Each text setting of each method in turn, and every way to write a key."""
    yield {"method": code}
    for keys in (code, [code], f"tools,{code}", {"name": code}, [{"name": "embeddings", "encoder": code}]):
        yield {"method": "gigpo", "keys": keys}
    needed = {"g_ra": {"threshold": 1}, "salt": {"similarity": 0.9, "encoder": code}}
    for method in methods():
        for key, default in method.settings.items():
            if isinstance(default, str | None) and key != "pool":
                yield {"method": method.name, key: code}
                yield {"method": method.name, **needed.get(method.name, {}), key: code}


@pytest.mark.integration
@pytest.mark.parametrize("spelling", ["./theirs.py:f", "{folder}/theirs.py:f", "theirs:f"])
def test_nothing_that_a_run_or_a_log_names_is_imported(run, tmp_path, monkeypatch, spelling):
    for folder in (tmp_path, run):
        (folder / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\nf = print")
    monkeypatch.syspath_prepend(tmp_path)
    code = spelling.format(folder=tmp_path)
    log = run / "episodes/update-000001.jsonl"
    named = dict.fromkeys(("method", "keys", "encoder", "env", "model"), code)
    logs.write(log, [replace(episode, tokenizer=code, metadata=named) for episode in logs.read(log)])
    (run / "summary.json").write_text(json.dumps(named | {"environment": code}))
    parts = {table: {"name": code} for table in ("env", "agent", "model", "source", "critic")}

    for table in tables_that_name(code):
        (run / "recipe.toml").write_text(tomli_w.dumps({"extends": code, **parts, "credit": table}))
        view("report.html", runs=[run], methods=["grpo"])
        assert not (tmp_path / "ran").exists(), table
    for source in (run, log):
        for command in ("view", "credit", "diagnose"):
            main([command, str(source)])
        assert (
            assign(logs.read(source))[0].steps[0].advantage > 0 and diagnose(logs.read(source)).episodes == 2
        )
    assert not (tmp_path / "ran").exists()

    importlib.import_module("theirs")  # The marker does show an import.
    del sys.modules["theirs"]
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "table",
    [
        {"method": "m_grpo", "worker": "worker"},
        {"method": "murphy", "backup": "max"},
        {"method": "salt", "base": "rloo", "pool": "steps"},
    ],
)
def test_a_setting_that_is_a_plain_word_is_not_taken_for_code(run, table):
    (run / "recipe.toml").write_text(tomli_w.dumps({"credit": table}))
    view("report.html", runs=[run])
    data = data_of(run.parent / "report.html")
    assert data["methods"][0]["name"] == table["method"] and "runs no code" not in str(data["notes"])


def test_an_estimators_name_is_not_loaded_as_a_model(run):
    table = {"method": "salt", "similarity": 0.9, "encoder": "grpo"}
    (run / "recipe.toml").write_text(tomli_w.dumps({"credit": table}))
    assert "as its encoder may" in str(view("report.html", runs=[run]).notes)


@every_command
def test_a_newer_run_is_refused(run, capsys, command):
    assert inputs.RUN_FORMAT == FORMAT
    (run / "recipe.toml").write_text(f"format = {FORMAT + 1}")
    assert f"{run} has format 2, from a newer Saltus; upgrade" in refusal(capsys, command, run)


@every_command
@pytest.mark.parametrize("rest", [{"steps": []}, {"moves": [1]}])
def test_a_newer_log_is_refused_whatever_its_keys(run, capsys, command, rest):
    (log := run / "episodes/update-000002.jsonl").write_text(
        json.dumps({"format_version": 2, "task_id": "t", **rest})
    )
    for source in (log, run):
        assert f"{log}, line 1: the record has format version 2" in refusal(capsys, command, source)


@every_command
def test_an_output_that_cannot_be_written_is_refused_before_reading(run, monkeypatch, capsys, command):
    (log := run / "broken.jsonl").write_text("{nonsense,\n")
    assert f"{log} is not a folder that can" in refusal(capsys, command, log, "--out", log / "out")
    monkeypatch.setattr(os, "access", lambda *_: False)  # No mode keeps root out.
    assert f"{run} is not a folder that can" in refusal(capsys, command, log, "--out", run / "new/out")


def full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@every_command
def test_a_full_disk_leaves_the_earlier_output(run, tmp_path, monkeypatch, capsys, command):
    (out := tmp_path / "out").touch()  # As mktemp leaves it.
    main([command, str(run), "--out", str(out)])
    before, _ = out.read_bytes(), capsys.readouterr()
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in refusal(capsys, command, run, "--out", out)
    assert before and out.read_bytes() == before and sorted(tmp_path.iterdir()) == [out, run]


def test_a_full_temporary_folder_is_named(run, monkeypatch, capsys):
    monkeypatch.setattr(spool, "_IN_MEMORY", 1)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: full())
    assert "set TMPDIR" in refusal(capsys, "credit", run)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--top=-1", "whole number from 0"),
        ("--success-at=nan", "finite number"),
        ("--error-pattern=(", "not a regular expression"),
        ("--judge-key-variable=KEY", "need --judge"),
    ],
)
def test_an_option_that_makes_no_sense_is_refused(run, capsys, option, message):
    assert message in refusal(capsys, "diagnose", run, option)
