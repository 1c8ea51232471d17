"""Replay ARPO: which groups get a replay, and which tasks are kept."""

from dataclasses import replace
from random import Random

import pytest
import torch
from support.games import Talk, calls_of, play
from support.models import make_engine, nudge, random_model
from support.shipped import shipped
from support.sources import SMALL, assert_resumes, updates

from saltus.engine.models.tiny import tiny_tokenizer
from saltus.rollout import Arena
from saltus.signals import Means
from saltus.train import train

CHANGES = SMALL | {"env.moves": 2, "source.tries": 32}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    train("replay_arpo", CHANGES, out=folder)
    return folder


@pytest.fixture(scope="module")
def engine():
    tokenizer = tiny_tokenizer()
    return make_engine(random_model(vocab_size=len(tokenizer)), tokenizer=tokenizer)


@pytest.fixture
def select(engine):
    """Gives the selection a group with these rewards, and returns what comes of it."""
    [played], means = play(engine, Talk, reply_tokens=2), Means(Arena(engine, Talk), None, {}, draw=Random(0))

    def of(name, rewards, task="task", **settings):
        group = [
            replace(played, task_id=task, id=f"{name}{i}", group=name, steps=(replace(step, reward=reward),))
            for i, reward in enumerate(rewards)
            for step in played.steps[:1]
        ]
        changes = {f"select.{key}": value for key, value in settings.items()}
        return shipped("replay_arpo", changes).select(group, means)

    return of


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([0, 0, 0], [1, 0, 0]),
        ([0.1, 0.18], [1, 0.18]),  # A deviation of 0.04 for the population, and 0.057 for a sample.
        ([0, 0.11], [0, 0.11]),
        ([0.2, 0.2], [0.2, 0.2]),
        ([0], [0]),
    ],
)
def test_only_a_group_that_failed_throughout_is_given_a_success(select, rewards, expected):
    assert [e.reward for e in select("a", [0, 1, 0.1])] == [0, 1, 0.1]
    assert [e.reward for e in select("b", [0, 0], task="other")] == [0, 0]
    actual = select("c", rewards)
    assert [e.reward for e in actual] == expected and {e.group for e in actual} == {"c"}


def test_a_buffer_keeps_the_latest_fresh_successes(select):
    select("a", [1, 1, 0.1, 1, 0], size=2)
    assert {select("b", [0, 0], size=2)[0].metadata["replayed"] for _ in range(12)} == {"a1", "a3"}


def test_a_replayed_episode_starts_at_a_ratio_of_one(select, engine):
    [then] = calls_of(select("a", [1, 0])[0])
    nudge(engine)
    [now] = calls_of(select("b", [0, 0])[0])
    with torch.no_grad():
        assert now.logprobs == pytest.approx(engine.score([then]).logprobs.tolist(), abs=1e-5)
    assert now.reply == then.reply and now.logprobs != pytest.approx(then.logprobs, abs=1e-3)


def test_replay_arpo_trains_on_solvable_tasks_and_on_replays(run):
    rows, batches = zip(*updates(run), strict=True)
    assert {e.task_id for batch in batches for e in batch} == {"train 1", "train 2"}  # In two moves.
    assert any(row["replayed"] for row in rows)
    for row, batch in zip(rows, batches, strict=True):
        places = [i for i, e in enumerate(batch) if "replayed" in e.metadata]
        assert row["success"] == (sum(e.success for e in batch) - len(places)) / 16
        assert row["replayed"] == len(places) and row["logprob_gap"] < 1e-4
        for i in places:
            actual = [e.steps[0].advantage for e in batch[i : i + 4]]
            assert actual == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-4)


def test_stopping_and_resuming_changes_nothing(run, tmp_path):
    assert_resumes("replay_arpo", CHANGES, run, tmp_path, 4)
