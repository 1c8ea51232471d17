"""DAPO, as it ships."""

import math

import pytest
from support.losses import worked
from support.selections import made, played, source_of
from support.shipped import shipped

from saltus import Call, Episode, Step


def test_an_episode_within_the_default_limits_can_be_penalised_for_its_length():
    recipe = shipped("dapo")
    step = Step("", "", 0.0, calls=(Call((1,), (2,) * 256, "s" * 256),))
    group = [Episode("t", (step,) * turns) for turns in (16, 18, 20)]  # They cost 0, 0.5 and 1.
    assert [c.advantages[0] for c in recipe.credit.estimator(group).credits] == pytest.approx(
        [1, 0, -1], abs=1e-4
    )
    assert recipe.rollout.reply_tokens == 256 and recipe.rollout.max_turns > 20


def test_the_upper_clip_is_higher():
    assert worked(shipped("dapo").objective.build(), [[[math.log(1.5)]]])[0] == pytest.approx(-1.28)


def test_mixed_needs_a_success_and_a_known_failure():
    means = played(tasks=0)[1]
    others = {"tied": 1, "unknown": None, "a": 0, "b": 0, "c": 0, "spare": 0}
    episodes = [episode for task, other in others.items() for episode in made(task, ("a", 1), ("b", other))]
    assert "".join(episode.task_id for episode in shipped("dapo").select(episodes, means)) == "aabbcc"


def test_refill_plays_until_enough_groups_are_mixed():
    means = played(tasks=0)[1]
    batch = source_of("dapo", None, {"rollout.group_size": 2, "source.rounds": 50}).next_batch(1, {})
    assert (
        len(shipped("dapo").select(batch, means)) == 6 > len(shipped("dapo").select(batch[:-6], means))
        and len(batch) > 6
    )
