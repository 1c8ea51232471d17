"""RC-GRPO: the prompts of its two stages, and its advantages."""

import json
from collections import Counter

import pytest
from support.games import calls_of
from support.runs import Doors, metrics_of
from support.shipped import shipped
from support.sources import (
    SMALL,
    assert_resumes,
    source_of,
    updates,
)
from transformers import AutoTokenizer

from saltus import Task, logs
from saltus.rollout import Attempt
from saltus.train import train

CHANGES = SMALL | {"env.moves": 2, "stages.condition": {"source.tasks": 8, "train.updates": 2}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    train("rc_grpo", CHANGES, out=folder)
    return folder


def test_as_it_ships_it_asks_for_both_goals_in_a_group_and_evaluates_with_the_high_one():
    assert shipped("rc_grpo").stages["condition"].source.name == "reward_labelled"
    source, memory = source_of("rc_grpo", Doors, [Task("t")], tasks=1, group_size=64), {"high_share": 0.25}
    goals = Counter(episode.metadata["reward_goal"] for episode in source.next_batch(1, memory))
    assert 8 <= goals["high"] == 64 - goals["low"] <= 24
    [attempt] = source.held_out([Attempt(Task("t"), 0, "0")], memory)
    assert attempt.given == {"instruction": "Reward: high"}


def opening(folder, episodes):
    """The start of each one's first prompt, with the goal that it is noted to have."""
    decode = AutoTokenizer.from_pretrained(folder / "model").decode
    return {
        (e.metadata.get("reward_goal"), decode(calls_of(e)[0].prompt).split("length")[0]) for e in episodes
    }


def test_rc_grpo_teaches_both_goals_and_asks_for_both_in_the_same_words(run):
    folder = run
    prompts = {goal: f"<|system|>Reward: {goal}\n\nWalk.<|end|><|user|>" for goal in ("high", "low")}
    taught, asked = (
        [e for _, batch in updates(folder, stage) for e in batch] for stage in ("condition", "train")
    )
    assert opening(folder, taught) == opening(folder, asked) == set(prompts.items())
    assert all((e.metadata["reward_goal"] == "high") == e.success for e in taught)
    assert opening(folder, logs.read(folder / "held_out/after.jsonl")) == {(None, prompts["high"])}

    share = sum(e.success for e in logs.read(folder / "collected/condition.jsonl")) / 32
    assert json.loads((folder / "source.json").read_text())["high_share"] == share < 0.35
    assert sum(e.metadata["reward_goal"] == "high" for e in asked) / 80 == pytest.approx(share, abs=0.12)


def test_rc_grpo_compares_a_group_across_its_goals(run):
    by_wins = {1: (1.5, -0.5), 2: (0.866, -0.866), 3: (0.5, -1.5)}  # Standard scores in a group of four.
    groups = [batch[i : i + 4] for _, batch in updates(run) for i in range(0, 16, 4)]
    mixed = [group for group in groups if len({e.metadata["reward_goal"] for e in group}) == 2]
    assert any(e.success for group in mixed for e in group)
    for group in mixed:
        won, lost = by_wins.get(sum(e.success for e in group), (0, 0))
        expected = [won if e.success else lost for e in group]
        assert [e.steps[0].advantage for e in group] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_rc_grpos_first_stage_teaches_the_model_to_heed_its_goal(tmp_path):
    changes = {
        "model.name": "tiny",
        "env.moves": 2,
        "rollout": {"tasks": 4, "group_size": 32},
        "warmup": {"updates": 8, "episodes": 16},
        "stages.condition": {"source.tasks": 16, "train.updates": 100, "rollout.group_size": 12},
        "source.high_share": 0.5,
        "train": {"updates": 1, "learning_rate": 3e-3},
        "output.max_episodes": 0,
    }
    train("rc_grpo", SMALL | changes, out=tmp_path)
    first = metrics_of(tmp_path)[-1]  # Played before any reinforcement. Half of the tasks can be won.
    assert first["success_high"] > first["success_low"] + 0.2


@pytest.mark.parametrize("done", [2, 3])
def test_stopping_and_resuming_changes_nothing(run, tmp_path, done):
    assert_resumes("rc_grpo", CHANGES, run, tmp_path, done)
