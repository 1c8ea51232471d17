"""What the sources that choose tasks and turn limits refuse, and that they learn."""

import pytest
from support.games import Talk, calls_of
from support.harness import assert_learns, scrambled
from support.sources import SMALL, UNPAID, Corridor, updates

from saltus import SaltusError, Task, logs
from saltus.envs.mix import Mix
from saltus.methods.early_stop.source import EarlyStop
from saltus.recipe.load import load_recipe
from saltus.rollout import Arena, Attempt
from saltus.train import train
from saltus.train.sources.base import SourceContext

CHANGES = SMALL | {"source.factor": 1.5, "train.updates": 3}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    train("early_stop", CHANGES, out=folder)
    return folder


def longest(episodes):
    return max(len(episode.steps) for episode in episodes)


def test_early_stop_gives_each_task_a_multiple_of_the_experts_moves(run):
    budgets = {"train 1": 1, "train 2": 3, "train 3": 4, "train 4": 50}  # The expert loses the last.
    for row, episodes in updates(run):
        stopped = [episode for episode in episodes if "stopped" in episode.metadata]
        assert stopped == [e for e in episodes if not e.success and e.task_id != "train 4"]
        assert all(len(e.steps) == len(calls_of(e)) == budgets[e.task_id] for e in stopped)
        assert all(len(e.steps) <= budgets[e.task_id] for e in episodes) and longest(episodes) == 9
        assert (row["budget"], row["expert_failures"]) == (14.5, 1) and row["stopped"] == len(
            stopped
        ) / 16 > 0
    assert not any(e.metadata for e in logs.read(run / "held_out/after.jsonl"))


def test_early_stop_bears_a_batch_of_a_mix_in_which_no_member_has_an_expert():
    arena = Arena(None, Mix({"led": Corridor, "alone": Talk}, {"led": 1, "alone": 1}))
    source = EarlyStop(SourceContext(arena, None, None, None, ""))
    assert source._expert_lengths([Attempt(Task("alone/1"), 0, "0", "group")]) == {"group": None}


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [
        ("scaling_inter", {"rollout.max_turns": 3}, "goes up to 4"),
        ("scaling_inter", {"source.turns": []}, "source.turns"),
        ("early_stop", {"source.factor": 0.5}, "source.factor"),
        ("quiz", {"source.name": "reward_conditioned"}, "follows a stage"),
        ("replay_arpo", {"rollout.group_size": 1}, "raise rollout.group_size"),
        ("quiz", {"source.name": "dtac"}, "past_successes"),
        ("dtac", {"source.hard_share": 0.99}, "more than 1"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(name, changes, said):
    with pytest.raises(SaltusError, match=said):
        load_recipe(name, changes)


@pytest.mark.parametrize(
    ("name", "said"),
    [("early_stop", "with an expert"), ("rc_grpo", "0 of 192 episodes"), ("replay_arpo", "solved none of 6")],
)
def test_a_method_with_nothing_to_go_on_says_so(name, said, tmp_path):
    with pytest.raises(SaltusError, match=said):
        train(name, SMALL | UNPAID, out=tmp_path)


QUIZ = {
    "env.things": 1,
    "agent": {"history": 0, "system": ""},
    "objective.entropy.weight": 0.2,
    "warmup": {"teacher": "expert", "updates": 3},
    "train": {"updates": 40, "learning_rate": 1e-3},
    "eval": {"tasks": 24, "attempts": 4},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scaling_inter", "early_stop", "replay_arpo", "dtac"])
def test_each_recipe_learns(name, tmp_path):
    assert_learns(name, QUIZ, tmp_path, margin=0.2)


@pytest.mark.slow
def test_rc_grpo_learns_in_its_second_stage(tmp_path):
    changes = QUIZ | {
        "stages.condition": {"train.updates": 2, "source.tasks": 16},
        "objective.entropy.weight": 0.1,
        "train.updates": 55,
    }
    # Shuffled credit would not reach the labels of the first stage.
    summary = assert_learns("rc_grpo", changes, tmp_path, control=scrambled)
    assert summary.after.success > summary.stages["condition"].success + 0.25
