"""Short runs of agents with roles, and episodes of theirs that are written by hand."""

from collections import defaultdict
from dataclasses import replace
from statistics import mean, stdev

import pytest

from saltus import Call, Episode, Step, logs
from saltus.train import train
from support.games import calls_of
from support.runs import metrics_of

SHORT = {
    "model.name": "tiny",
    "deterministic": True,
    "rollout.tasks": 3,
    "warmup": {"updates": 1, "episodes": 4},
    "train.updates": 1,
    "eval": {"tasks": 4, "every": 0},
}


def one_update(name, folder, **changes):
    """The episodes of the first update after the warm-up, in groups."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("saltus.train.setup.VOCABULARY_EPISODES", 16)
        train(name, SHORT | changes, out=folder)
    assert metrics_of(folder)[-1]["logprob_gap"] < 1e-4 and metrics_of(folder)[-1]["grad_norm"] > 0
    groups = defaultdict(list)
    for episode in logs.read(folder / "episodes/update-000002.jsonl"):
        groups[episode.group].append(episode)
    return list(groups.values())


def roles_in(*groups):
    """For each role, its adapter and whether any of its tokens bears a loss."""
    calls = calls_of(*(episode for group in groups for episode in group))
    trained = {call.role for call in calls if call.scored}
    [*actual] = {(call.role, call.adapter) for call in calls}
    assert len(dict(actual)) == len(actual)
    return {role: (adapter, role in trained) for role, adapter in actual}


def z(values):
    return [(value - mean(values)) / (stdev(values) + 1e-6) for value in values]


def has_outcome_credit(groups):
    return all(
        step.advantage == pytest.approx(wanted, abs=1e-5)
        for group in groups
        for episode, wanted in zip(group, z([member.reward for member in group]), strict=True)
        for step in episode.steps
    )


def team_episode(reward, *turns):
    """A turn is its calls' roles, each with a reply of one token. `!` marks an action that was not valid."""
    steps = [
        Step(
            "",
            "",
            0.0,
            valid="!" not in turn,
            calls=tuple(Call((1,), (2,), "s", role=role) for role in turn.strip("!").split()),
        )
        for turn in turns
    ]
    return Episode("task", (*steps[:-1], replace(steps[-1], reward=reward)))


def token_advantages(recipe, group):
    """The advantage of each token of the group, in order, by the recipe's estimator."""
    credits = recipe.credit.estimator(group).credits
    return [float(value) for credit in credits for step in credit.token_advantages for value in step]
