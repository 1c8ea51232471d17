import importlib.util

import pytest
from support.runs import QUICK, metrics_of, refusal

from saltus.train import train


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "quick.toml").write_text(QUICK)
    return tmp_path / "quick.toml"


@pytest.mark.slow
def test_tensorboard_shows_each_update_once_after_a_resume(recipe, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(recipe, {"output.tensorboard": True}, out=(run := tmp_path / "run"))
    train(run, {"train.updates": 8}, resume=True)
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    expected = [(row["update"], pytest.approx(row["loss"])) for row in metrics_of(run)[2:]]
    assert [(point.step, point.value) for point in events.Scalars("train/loss")] == expected
    assert [point.step for point in events.Scalars("validation/success")] == [5, 8, 10]


@pytest.mark.slow
def test_wandb_gets_the_metrics_under_one_id(recipe, tmp_path, monkeypatch):
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CONFIG_DIR": tmp_path,
        "CACHE_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    import wandb

    sent, log = [], wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda run, data: (sent.append((run.id, data)), log(run, data)))
    try:
        train(recipe, {"output.wandb": "trial"}, out=(run := tmp_path / "run"))
        train(run, {"train.updates": 7}, resume=True)
    finally:
        wandb.teardown()
    assert len({name for name, _ in sent}) == 1 and len(list(run.glob("wandb/offline-run-*/*.wandb"))) == 2
    assert [data["train/loss"] for _, data in sent if "train/loss" in data] == [
        r["loss"] for r in metrics_of(run)[2:]
    ]


def test_a_missing_tracker_is_named_before_anything_starts(recipe, tmp_path, capsys, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *more: None if name == "wandb" else find(name, *more)
    )
    assert "pip install 'wandb>=0.22' (or pip install '.[wandb]'" in refusal(
        capsys, "train", recipe, "--set=output.wandb=x", "--out", tmp_path / "run"
    )
    assert not (tmp_path / "run").exists()
