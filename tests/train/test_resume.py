import datetime
import signal
import subprocess
import sys
import tomllib

import pytest
from support.models import make_engine
from support.runs import ENVIRONMENT, Doors, contents, metrics_of, outcome, refusal

from saltus import SaltusError, logs
from saltus.engine import Engine
from saltus.train import evaluate, train
from saltus.train.folder import RunFolder
from saltus.train.learner import Learner
from saltus.train.sources.base import Source

pytestmark = pytest.mark.integration


def interrupt_at(monkeypatch, owner, method, count, number=signal.SIGINT):
    """Send this process a signal when a method has returned for the `count`th time."""
    original, calls = getattr(owner, method), []

    def counted(*arguments, **keywords):
        result = original(*arguments, **keywords)
        calls.append(1)
        if len(calls) == count:
            signal.raise_signal(number)
        return result

    monkeypatch.setattr(owner, method, counted)


@pytest.mark.pitfall(46)
@pytest.mark.parametrize(
    "done", [1, 2, 4, 5], ids=["in the warm-up", "between stages", "in a pass", "between passes"]
)
@pytest.mark.parametrize("adapter", [False, True])
def test_stopping_and_resuming_changes_nothing(recipe, tmp_path, monkeypatch, done, adapter):
    changes = {"credit.method": "support.runs:counting"}
    if adapter:
        make_engine().save(tmp_path / "base")
        changes |= {"model.name": tmp_path / "base", "model.lora_rank": 2, "model.top_layers": 2}
    train(recipe, changes, out=tmp_path / "whole")
    interrupt_at(monkeypatch, Source, "next_batch", done + 1)
    with pytest.raises(KeyboardInterrupt):
        train(recipe, changes, out=tmp_path / "parts")
    assert RunFolder(tmp_path / "parts").checkpoints.last().name == f"update-{done:06d}"
    train(tmp_path / "parts", resume=True)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


def test_a_signal_between_two_minibatches_waits_for_the_update(recipe, tmp_path, monkeypatch):
    train(recipe, out=tmp_path / "whole")
    interrupt_at(
        monkeypatch, Engine, "weights_changed", 7, signal.SIGTERM
    )  # In the update that a validation follows.
    with pytest.raises(KeyboardInterrupt):
        train(recipe, out=tmp_path / "parts")
    assert len(metrics_of(tmp_path / "parts")) == 5
    train(recipe, out=tmp_path / "parts", resume=True)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


SIGNALLED = """
import os, sys
from saltus.cli import main
from saltus.train.folder import RunFolder
from saltus.train.learner import Learner

owner, method = {"save": (Learner, "save"), "update": (RunFolder, "record")}[sys.argv[1]]
original, calls = getattr(owner, method), []

def counted(*arguments):
    original(*arguments)
    calls.append(1)
    if len(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), int(sys.argv[3]))

setattr(owner, method, counted)
main(sys.argv[4:])
"""


def command(*arguments):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], env=ENVIRONMENT, capture_output=True, text=True
    )


@pytest.mark.pitfall(46, 47)
def test_a_run_killed_again_and_again_ends_with_the_same_weights(recipe, tmp_path):
    assert command("-m", "saltus", "train", recipe, "--out", tmp_path / "whole").returncode == 0
    run, arguments = tmp_path / "parts", ("train", recipe, "--out", tmp_path / "parts", "--resume")
    for moment, count, number, status, last in [
        ("update", 3, signal.SIGKILL, -9, 2),
        ("save", 2, signal.SIGKILL, -9, 4),
        ("update", 2, signal.SIGTERM, 143, 6),
        ("update", 1, signal.SIGINT, 130, 7),
    ]:
        result = command("-c", SIGNALLED, moment, count, int(number), *arguments)
        assert result.returncode == status and "Traceback" not in result.stderr
        assert ("--resume" in result.stderr) == (status > 0)
        assert RunFolder(run).checkpoints.last().name == f"update-{last:06d}"
        assert bool(list(run.rglob("*.partial"))) == (moment == "save")
    assert command("-m", "saltus", *arguments).returncode == 0
    assert outcome(run) == outcome(tmp_path / "whole")


@pytest.mark.pitfall(47)
def test_a_full_disk_leaves_the_last_checkpoint(recipe, tmp_path, monkeypatch):
    save = Learner.save

    def save_until_full(learner, path):
        if learner.engine.version > 2:
            raise OSError(28, "No space left on device")
        save(learner, path)

    with monkeypatch.context() as patch, pytest.raises(SaltusError, match="No space left"):
        patch.setattr(Learner, "save", save_until_full)
        train(recipe, out=tmp_path / "run")
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["update-000002"]
    assert train(tmp_path / "run", resume=True).updates == 8


@pytest.mark.pitfall(47)
def test_a_finished_run_says_so_and_can_be_extended(recipe, tmp_path, caplog):
    summary = train(recipe, out=(run := tmp_path / "run"))
    before = contents(run)
    assert train(recipe, out=run, resume=True) == summary
    assert "nothing left to do" in caplog.text and contents(run) == before
    assert train(recipe, {"train.updates": 7}, out=run, resume=True).updates == len(metrics_of(run)) == 9


def test_nothing_is_overwritten(recipe, tmp_path, capsys):
    train(recipe, out=(run := tmp_path / "run"))
    before = contents(tmp_path)
    assert "add --resume" in refusal(capsys, "train", recipe, "--out", run)
    assert "seed = 0, not 1" in refusal(capsys, "train", recipe, "--out", run, "--resume", "--set", "seed=1")
    assert "other than a run" in refusal(capsys, "train", recipe, "--out", tmp_path, "--resume")
    assert "other than a run" in refusal(capsys, "train", recipe, "--out", recipe)
    with RunFolder(run).claim(resume=True):
        second = command("-m", "saltus", "train", run, "--resume", "--set", "train.updates=9")
    assert second.returncode == 2 and "still going" in second.stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize("file", ["state.json", "optimizer.safetensors", "model.safetensors"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_serves(recipe, tmp_path, file):
    train(recipe, out=(run := tmp_path / "run"))
    (last := run / "checkpoints/update-000008").joinpath(file).write_bytes(b"{")
    with pytest.raises(SaltusError, match="update-000008 is damaged"):
        train(run, {"train.updates": 7}, resume=True)
    last.rename(tmp_path / "aside")
    assert train(run, {"train.updates": 7}, resume=True).updates == len(metrics_of(run)) == 9


@pytest.mark.pitfall(7)
def test_the_date_of_a_run_outlives_a_resume(recipe, tmp_path):
    train(recipe, {"model.date": "2024-02-29"}, out=(run := tmp_path / "run"))
    train(recipe, {"train.updates": 7}, out=run, resume=True)
    assert tomllib.loads((run / "recipe.toml").read_text())["model"]["date"] == datetime.date(2024, 2, 29)


def test_a_run_whose_checkpoints_are_gone_keeps_its_weights(recipe, tmp_path):
    summary = train(recipe, out=(run := tmp_path / "run"))
    (run / "checkpoints").rename(tmp_path / "aside")
    before = contents(run)
    assert train(run, resume=True) == summary
    with pytest.raises(SaltusError, match="no checkpoint to go on from"):
        train(run, {"train.updates": 9}, resume=True)
    assert contents(run) == before


def test_eval_does_not_pass_off_older_weights_as_the_runs(recipe, tmp_path, monkeypatch):
    train(recipe, out=(run := tmp_path / "run"))
    interrupt_at(monkeypatch, Source, "next_batch", 2)
    with pytest.raises(KeyboardInterrupt):
        train(run, {"train.updates": 20}, resume=True)
    with pytest.raises(SaltusError, match="not finished"):
        evaluate(run, trust_code=True)


def test_a_tiny_model_keeps_its_words_when_the_environments_change(recipe, tmp_path, monkeypatch):
    train(recipe, out=(run := tmp_path / "run"))
    monkeypatch.setattr(Doors, "instructions", "All new words here.", raising=False)
    train(run, {"train.updates": 7}, resume=True)
    assert len({episode.tokenizer for episode in logs.read(run)}) == 1


def forgetful(episodes, context):
    context.state[1] = "a key that JSON would turn into text"
    return [0.0] * len(episodes)


def test_a_memory_that_would_not_survive_a_checkpoint_is_refused_at_once(recipe, tmp_path):
    with pytest.raises(SaltusError, match="the estimator may keep only"):
        train(recipe, {"credit.method": forgetful}, out=tmp_path / "run")


def test_a_critic_that_is_an_adapter_resumes(recipe, tmp_path, monkeypatch):
    make_engine().save(tmp_path / "base")
    changes = {"model.name": tmp_path / "base", "model.lora_rank": 2, "method": "ppo", "critic.head_start": 1}
    train(recipe, changes, out=tmp_path / "whole")
    interrupt_at(monkeypatch, Source, "next_batch", 5)
    with pytest.raises(KeyboardInterrupt):
        train(recipe, changes, out=tmp_path / "parts")
    train(tmp_path / "parts", resume=True)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    assert any("critic/weights" in name for name in outcome(tmp_path / "parts"))
