"""Retries: who tries again, with what feedback, and for what advantage."""

import re
from functools import partial

import pytest
from support.games import calls_of
from support.sources import Hinted, quick_run
from support.trees import assert_advantages, root


def test_retries_are_compared_within_and_across_rounds():
    again = {"metadata": {"retry": 1}}
    group = [root("a", 1), root("b", 1), root("c", 1, 1, **again), root("d", 1, 0, **again)]
    z = 0.5**0.5
    assert_advantages(group, "feedback_retry", [[-0.25], [-0.25], [z + 0.25], [0.25 - z]])
    assert_advantages(group, "feedback_retry", [[-0.5], [-0.5], [z + 0.5], [0.5 - z]], across=2)


@pytest.fixture
def quick(tmp_path):
    return partial(quick_run, tmp_path)


def test_only_a_group_that_failed_tries_again_and_it_is_told_why(quick):
    metrics, episodes = quick("feedback_retry", {"env.name": Hinted, "source.rounds": 2, "train.updates": 1})
    assert [e.metadata.get("retry") for e in episodes] == [None] * 8 + [1] * 8 + [2] * 8
    assert re.fullmatch("This failed: (left|right)\nshut", episodes[-1].metadata["feedback"])
    assert len(calls_of(episodes[-1])[0].prompt) > len(calls_of(episodes[0])[0].prompt)
    metrics, _ = quick("feedback_retry", {"env.doors": ["left"], "train.updates": 1}, out="won")
    assert metrics[0]["retries"] == 0


def test_the_writer_can_give_the_feedback(quick):
    changes = {"env.name": Hinted, "source.feedback": "writer", "writer.text_chars": 12, "train.updates": 1}
    _, episodes = quick("feedback_retry", changes)
    told = [episode.metadata["feedback"] for episode in episodes if "retry" in episode.metadata]
    assert told and all(text.startswith("Feedback: ") for text in told)
