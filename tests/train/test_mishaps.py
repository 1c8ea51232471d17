"""Whatever stops a run, it says why in a line, and goes on to the result that it would have had."""

import errno
import json
import math
import os
import signal

import pytest
from support.runs import QUICK, metrics_of, outcome, refusal

from saltus import SaltusError
from saltus.cli import main
from saltus.engine import Engine
from saltus.objectives.objective import Objective
from saltus.train import display, evaluate, train
from saltus.train.folder import RunFolder
from saltus.train.learner import Learner
from saltus.train.summary import Summary
from saltus.train.validation import Evaluator

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    (recipe := (folder := tmp_path_factory.mktemp("whole")) / "quick.toml").write_text(QUICK)
    train(recipe, out=folder / "run")
    return outcome(folder / "run")


def before_call(patch, owner, method, count, mishap):
    """From the `count`th call of a method on, `mishap` happens first."""
    original, calls = getattr(owner, method), []

    def counted(*arguments, **keywords):
        calls.append(1)
        if len(calls) >= count:
            mishap(len(calls) - count)
        return original(*arguments, **keywords)

    patch.setattr(owner, method, counted)


@pytest.mark.parametrize(
    ("owner", "method", "count"),
    [
        pytest.param(Engine, "load", 1, id="loading"),
        pytest.param(Evaluator, "play_test", 1, id="the first test"),
        pytest.param(Objective, "backward", 1, id="the first update"),
        pytest.param(Evaluator, "play_test", 2, id="the test after the warm-up"),
        pytest.param(Objective, "backward", 5, id="a backward pass"),
        pytest.param(Evaluator, "validate", 1, id="validation"),
        pytest.param(Learner, "save", 2, id="a checkpoint"),
        pytest.param(Evaluator, "play_test", 3, id="the last test"),
        pytest.param(Summary, "write", 1, id="the summary"),
    ],
)
def test_ctrl_c(recipe, tmp_path, monkeypatch, whole, owner, method, count):
    command = ["train", str(recipe), "--out", str(tmp_path / "run")]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        before_call(patch, owner, method, count, lambda later: later or signal.raise_signal(signal.SIGINT))
        main(command)
    main([*command, "--resume"])
    assert outcome(tmp_path / "run") == whole


@pytest.mark.parametrize("count", [1, 4, 5, 7, 12, 22, 40])
def test_a_disk_that_fills(recipe, tmp_path, monkeypatch, capsys, whole, count):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        before_call(patch, os, "fsync", count, full)
        said = refusal(capsys, "train", recipe, "--out", tmp_path / "run")
    assert "No space left" in said and str(tmp_path / "run") in said and ".partial" not in said
    assert not list(tmp_path.rglob("*.partial"))
    train(recipe, out=tmp_path / "run", resume=True)
    assert outcome(tmp_path / "run") == whole


def test_eval_gives_its_score_even_if_its_episodes_cannot_be_saved(recipe, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left on device: '.*e\.jsonl'$"):
        evaluate(recipe, out=tmp_path / "e.jsonl")
    assert "% of 4 episodes" in caplog.text


def test_a_project_that_has_moved(tmp_path, monkeypatch, capsys):
    (old := tmp_path / "old").mkdir()
    (old / "doors.py").write_text("from support.runs import Doors")
    (old / "quick.toml").write_text(QUICK.replace("support.runs:", "./doors.py:"))
    train(old / "quick.toml", out=old / "run")
    monkeypatch.chdir(old.rename(tmp_path / "new"))
    for command in ("eval run", "train run --resume"):
        assert refusal(capsys, *command.split()).endswith("add --set env.name=./doors.py:Doors")
    assert train("run", {"env.name": "./doors.py:Doors", "train.updates": 7}, resume=True).updates == 9
    assert evaluate("run").episodes == 4


def test_a_long_wait_shows_without_a_terminal(recipe, monkeypatch, capsys):
    monkeypatch.setattr(display, "QUIET_SECONDS", 0)
    evaluate(recipe, progress=True)
    assert "test 4/4 episodes" in capsys.readouterr().err


def test_a_read_only_folder_is_refused_before_a_model_loads(recipe, tmp_path, monkeypatch, capsys):
    def refuse(path, *arguments):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    monkeypatch.setattr(Engine, "load", lambda *arguments, **keywords: pytest.fail("a model was loaded"))
    monkeypatch.setattr(os, "mkdir", refuse)
    assert refusal(capsys, "train", recipe, "--out", tmp_path / "run") == (
        f"saltus: {tmp_path / 'run'}: Read-only file system; choose a place that can be written to"
    )


@pytest.mark.parametrize("count", [5, 6], ids=["in an update's first step", "in its second"])
def test_a_loss_that_is_not_finite(recipe, tmp_path, monkeypatch, capsys, whole, count):
    original, calls = Objective.backward, []

    def diverging(*arguments):
        calls.append(1)
        return original(*arguments) | ({"loss": math.nan} if len(calls) == count else {})

    with monkeypatch.context() as patch:
        patch.setattr(Objective, "backward", diverging)
        assert "not finite" in refusal(capsys, "train", recipe, "--out", tmp_path / "run")
    assert len(metrics_of(tmp_path / "run")) == 3
    train(tmp_path / "run", resume=True)
    assert outcome(tmp_path / "run") == whole


def test_the_remedy_for_a_loss_that_is_not_finite_can_be_taken(recipe, tmp_path):
    train(recipe, out=(run := tmp_path / "run"))
    train(run, {"train.learning_rate": 1e-5, "train.updates": 7}, resume=True)
    assert 0 < metrics_of(run)[-1]["learning_rate"] <= 1e-5
    with pytest.raises(
        SaltusError, match=r"learning_rate = 1e-05, not 0\.01"
    ):  # It is never changed unasked.
        train(recipe, {"train.updates": 8}, out=run, resume=True)


@pytest.mark.parametrize("file", ["summary.json", "checkpoints/update-000008/state.json"])
def test_a_file_from_a_newer_version(recipe, tmp_path, capsys, file):
    train(recipe, out=(run := tmp_path / "run"))
    (run / file).write_text(json.dumps({"format": 2}))
    assert "from a newer Saltus" in refusal(capsys, "eval", run, "--trust-code")
    assert "from a newer Saltus" in refusal(capsys, "train", run, "--resume")
    assert RunFolder(run).checkpoints.last().name == "update-000008"
