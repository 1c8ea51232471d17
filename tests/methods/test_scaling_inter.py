"""ScalingInter-RL: the turn limit over a run."""

from functools import partial

import pytest
from support.sources import SMALL, Corridor, assert_resumes, source_of, updates

from saltus import Task, logs
from saltus.train import train

CHANGES = SMALL | {"source": {"turns": [1, 3], "every": 2}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    train("scaling_inter", CHANGES, out=folder)
    return folder


def longest(episodes):
    return max(len(episode.steps) for episode in episodes)


def test_as_it_ships_the_limit_rises_twice_within_fifty_updates():
    endless = [Task("t", {"n": 4, "infeasible": True})]
    source = source_of("scaling_inter", partial(Corridor, 40), endless, tasks=1, group_size=1)
    assert [longest(source.next_batch(1, {"updates": done})) for done in (14, 15, 30)] == [10, 20, 30]


def test_the_horizon_rises_on_schedule_and_only_in_training(run):
    actual = [(row["horizon"], longest(episodes)) for row, episodes in updates(run)]
    assert actual == [(1, 1), (1, 1), (3, 3), (3, 3), (3, 3)]
    assert longest(logs.read(run / "held_out/after.jsonl")) == 9


def test_stopping_and_resuming_changes_nothing(run, tmp_path):
    assert_resumes("scaling_inter", CHANGES, run, tmp_path, 2)
