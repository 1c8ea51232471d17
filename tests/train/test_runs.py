"""What a run prints and leaves."""

import json
import subprocess
import sys

import pytest
from support.models import make_engine
from support.runs import Doors, metrics_of, outcome, refusal

from saltus import Episode, SaltusError, Step, Task, logs
from saltus.cli import main
from saltus.credit import estimator
from saltus.train import evaluate, train
from saltus.train.advice import is_tied
from saltus.train.tasks import TaskOrder, load_tasks

pytestmark = pytest.mark.integration


@pytest.mark.pitfall(16, 39, 49)
def test_the_run_folder(recipe, tmp_path, capsys):
    main(["train", str(recipe), "--out", str(run := tmp_path / "run"), "--set", "credit.method=salt"])
    printed = capsys.readouterr()
    assert all(line in printed.out for line in ("before training", "after warm-up", "after training"))
    assert "train 6/6  success" in printed.err and "left" in printed.err
    summary, rows = json.loads((run / "summary.json").read_text()), metrics_of(run)
    assert summary["before"]["episodes"] == summary["after"]["episodes"] == 4
    assert (summary["seed"], summary["environment_version"], summary["after"]["success"]) == (0, "7", 1)
    assert summary["after"]["interval"] == pytest.approx([0.51, 1], abs=0.001)
    assert [(row["update"], row["stage"]) for row in rows[1:3]] == [(2, "warmup"), (3, "train")] and len(
        rows
    ) == 8
    assert all({"merged", "changed", "tied_groups", "kl", "ended_timeout"} <= row.keys() for row in rows[2:])
    assert max(row["logprob_gap"] for row in rows) < 1e-5
    listed = json.loads((run / "held_out/tasks.json").read_text())
    assert listed["test"] == [episode.task_id for episode in logs.read(run / "held_out/after.jsonl")]
    assert [json.loads(line)["update"] for line in (run / "held_out/validation.jsonl").open()] == [5, 8]
    stored = logs.read(run)
    assert len(stored) == 2 * 4 + 6 * 8 and all(
        step.advantage is not None for e in stored for step in e.steps
    )


def test_the_best_checkpoint_and_the_last_few_are_kept(recipe, tmp_path):
    # Rewarded for the wrong door, so validation can only get worse, and a tie goes to the later update.
    changes = {"credit.method": contrary, "eval.every": 1, "warmup.updates": 0, "output.checkpoint_every": 1}
    summary = train(recipe, changes | {"train.minibatches": 1}, out=(run := tmp_path / "run"))
    kept = sorted(path.name for path in (run / "checkpoints").iterdir())
    assert kept == [summary.best_checkpoint, "update-000005", "update-000006"]
    assert evaluate(run, checkpoint="best").success == 1 and evaluate(run, checkpoint="last").success == 0


def contrary(episodes, context):
    return [(episode.reward - 0.5) * (1 if context.progress == 0 else -5) for episode in episodes]


@pytest.mark.parametrize(("cap", "stored"), [(20, 18), (5, 5), (0, 0)])
def test_stored_episodes_are_capped(recipe, tmp_path, cap, stored):
    train(recipe, {"output.max_episodes": cap}, out=tmp_path / "run")
    paths = sorted((tmp_path / "run").glob("episodes/*"))
    assert sum(len(logs.read(path)) for path in paths) == stored
    assert [path.stem for path in paths[:1] + paths[-1:]] == ["update-000001", "update-000008"][:cap]


@pytest.mark.parametrize("adapter", [False, True])
def test_eval_gives_the_runs_own_result(recipe, tmp_path, capsys, adapter):
    changes = {"eval.temperature": 1.0}
    if adapter:
        make_engine().save(tmp_path / "base")
        changes |= {"model.name": tmp_path / "base", "model.lora_rank": 2}
    summary = train(recipe, changes, out=(run := tmp_path / "run"))
    main(["eval", str(run), "--out", str(tmp_path / "played.jsonl")])
    assert json.loads(capsys.readouterr().out)["success"] == summary.after.success
    assert evaluate(recipe, changes, out=tmp_path / "untrained.jsonl") == summary.before

    def logprobs(path):
        return [call.logprobs for episode in logs.read(path) for step in episode.steps for call in step.calls]

    assert (
        logprobs(tmp_path / "played.jsonl")
        == logprobs(run / "held_out/after.jsonl")
        != logprobs(tmp_path / "untrained.jsonl")
    )


@pytest.mark.pitfall(48)
def test_a_seed_fixes_the_run(recipe, tmp_path):
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        train(recipe, {"seed": seed}, out=tmp_path / name)
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b") != outcome(tmp_path / "c")


def test_runs_get_folders_of_their_own(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [train(recipe).weights for _ in range(2)] == ["runs/quick/model", "runs/quick-2/model"]
    assert train(recipe, {"train.updates": 7}, resume=True).weights == "runs/quick-2/model"


@pytest.mark.pitfall(22)
def test_updates_without_differing_rewards_are_reported_with_advice(recipe, tmp_path, caplog):
    train(recipe, {"env.prize": 0}, out=tmp_path / "run")
    assert (
        caplog.text.count("for 3 updates no group had differing rewards") == 1
        and "warmup.updates" in caplog.text
    )


@pytest.mark.pitfall(15)
def test_a_batch_without_scored_tokens_is_reported_and_changes_nothing(recipe, tmp_path, caplog):
    train(recipe, {"env.doors": ["left"]}, out=(run := tmp_path / "run"))
    assert "no token to train on" in caplog.text and "NaN" not in (run / "metrics.jsonl").read_text()
    assert json.loads((run / "checkpoints/update-000008/state.json").read_text())["version"] == 0


def test_a_warm_up_imitates_stored_demonstrations(recipe, tmp_path):
    shown = [Episode("any", (Step(f"room {n}", "right"), Step("hall", "left"))) for n in range(6)]
    logs.write(tmp_path / "shown.jsonl", shown)
    changes = {"warmup.teacher": tmp_path / "shown.jsonl", "warmup.updates": 40, "train.updates": 0}
    summary = train(
        recipe, changes | {"agent.use_choices": False, "rollout.reply_tokens": 4}, out=tmp_path / "run"
    )
    assert (summary.before.success, summary.warmup.success) == (0, 1)
    assert {
        step.action for e in logs.read(tmp_path / "run/held_out/after.jsonl") for step in e.steps[:1]
    } == {"right"}


def test_a_warm_up_imitates_the_expert(tmp_path):
    changes = {
        "model.name": "tiny",
        "warmup.teacher": "expert",
        "warmup.updates": 25,
        "train.updates": 0,
        "eval.tasks": 2,
    }
    train("salt", changes | {"warmup.learning_rate": 0.005}, out=tmp_path)
    rows = metrics_of(tmp_path)
    assert all(row["success"] == 1 for row in rows) and rows[-1]["loss"] < 0.8 * rows[0]["loss"]


def test_a_faulty_set_up_leaves_no_run_behind(recipe, tmp_path, capsys):
    arguments = ("train", recipe, "--out", tmp_path / "run")
    assert "cannot load the model" in refusal(
        capsys, *arguments, "--set", f"model.name={tmp_path / 'nowhere'}"
    )
    assert "room for a reply" in refusal(capsys, *arguments, "--set", "rollout.context_tokens=2")
    assert "expert() method" in refusal(capsys, *arguments, "--set", "warmup.teacher=expert")
    faulty_term = ("--set", "warmup.updates=0", "--set", "objective.mine.name=math:sqrt")
    assert "the term sqrt raised TypeError" in refusal(capsys, *arguments, *faulty_term)
    assert train(recipe, out=(run := tmp_path / "run")).updates == 8
    for command in ("credit", "eval"):
        assert "not a log of episodes" in refusal(capsys, command, run, "--out", run / "metrics.jsonl")


def listing(order):
    class Listed(Doors):
        def tasks(self, split):
            return order(super().tasks(split))

    return Listed


@pytest.mark.pitfall(49)
def test_held_out_tasks_are_fixed_and_distinct():
    forward, backward = (load_tasks(listing(order), 10) for order in (list, lambda tasks: tasks[::-1]))
    assert forward.held_out("test", 4) == backward.held_out("test", 4) == forward.held_out("test", 99)[:4]
    assert len({task.id for task in forward.held_out("test", 99)}) == len(forward.held_out("test", 99)) == 6
    with pytest.raises(SaltusError, match="2 times"):
        load_tasks(listing(lambda tasks: tasks * 2), 10)
    with pytest.raises(SaltusError, match="in both train and validation"):
        load_tasks(listing(lambda tasks: [Task("same")]), 10)
    with pytest.raises(SaltusError, match="in both train and validation"):
        load_tasks(listing(lambda tasks: [Task(task.id, {"room": task.id[-1]}) for task in tasks]), 10)


@pytest.mark.pitfall(49)
def test_evaluation_does_not_depend_on_concurrency():
    changes = {"model.name": "tiny", "eval.temperature": 1.0, "eval.tasks": 20}
    assert evaluate("lake", changes | {"rollout.concurrency": 1}) == evaluate("lake", changes)


def test_each_pass_takes_every_task_once_in_a_new_order():
    order = TaskOrder(tasks := [Task(str(number)) for number in range(9)], seed=0)
    first, second = ([order[place].id for place in range(start, start + 9)] for start in (0, 9))
    assert sorted(first) == sorted(second) == [task.id for task in tasks] and first != second


def test_help_credit_and_logs_do_without_torch():
    code = "import sys, saltus.cli; saltus.credit, saltus.logs; saltus.cli.main(['--help'])"
    code += "; assert 'torch' not in sys.modules"
    assert (
        "train"
        in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    )


def test_groups_of_one_are_tied_only_if_the_whole_batch_is():
    batch = [Episode(f"t{at}", (Step("seen", "act", float(at > 0)),)) for at in range(3)]
    assert [is_tied(own, estimator("lava")(own)) for own in (batch, batch[1:])] == [False, True]
