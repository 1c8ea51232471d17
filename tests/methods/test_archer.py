"""ArCHer as it ships, and its critic against the plain model."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.critics import A, B, C, Plain, assert_loss, episode_of, every_split, make_critic, means_of, watch
from support.games import calls_of
from support.losses import worked
from support.models import make_engine, nudge
from support.selections import played
from support.shipped import shipped

from saltus import Episode, Step
from saltus.methods.archer import critic as archer
from saltus.methods.archer import selection


def test_the_actor_follows_reinforce_with_the_critics_advantage():
    recipe = shipped("archer")
    episodes = [Episode("t", (Step("", "", signals={"lead": lead}),)) for lead in (2.0, -1.0)]
    advantages = [credit.advantages[0] for credit in recipe.credit.estimator(episodes).credits]
    # There is no ratio or clip, and an action's tokens are summed.
    assert worked(recipe.objective.build(), [[[0.9, 0]], [[-0.9]]], advantages)[1] == [-1, -1, 0.5]
    assert recipe.critic.common.head_start == 20 and recipe.select.name == "replayed"


def test_replayed_acts_afresh_at_remembered_states():
    episodes, means = played()
    tried = selection.replayed(
        episodes[:6], replace(means, critic=SimpleNamespace(replay_buffer=episodes[6:])), states=5
    )
    assert len(tried) == 5 and all(episode.reward is None for episode in tried)
    assert {call.prompt for call in calls_of(*tried)} <= {call.prompt for call in calls_of(*episodes[6:])}


@every_split
def test_archers_loss_targets_and_lead(split, monkeypatch):
    critic = make_critic("archer", policy := make_engine(**split), gamma=0.9, tau=0.25, steps=1, turns=3)
    slow, seen, means = Plain(critic.engine), watch(critic), means_of(policy)
    nudge(critic.engine)
    plain = Plain(critic.engine)
    monkeypatch.setattr(means.draw, "choices", lambda known, k: known)
    monkeypatch.setattr(
        archer, "resample_calls", lambda _, calls, rng: [replace(c, reply=(99, 98)) for c in calls]
    )
    played = [episode_of([0.5, 2.0], A, B), episode_of([-1.0, 0.25], C, None)]

    leads = [(plain(c.prompt + c.reply)[:2].min() - plain(c.prompt)[2:].min()).item() for c in (A, B, C)]
    assert np.ravel(critic.score(played)) == pytest.approx([*leads, 0], abs=1e-5)

    loss = 0
    for call, target in [(A, 0.5 + 0.9 * slow(B.prompt)[2:].detach()), (B, 2.0), (C, -0.75)]:
        loss += ((plain(call.prompt + call.reply)[:2] - target) ** 2).sum() / 3
        loss += ((plain(call.prompt)[2:] - slow((*call.prompt, 99, 98))[:2].detach()) ** 2).sum() / 3
    assert_loss(critic.update(played, means), seen, loss, plain.weights)

    learnt = Plain(critic.engine)
    with critic.engine.reference():
        for actual, old, new in zip(
            critic.engine.parameters.values(), slow.weights, learnt.weights, strict=True
        ):
            torch.testing.assert_close(actual, 0.75 * old + 0.25 * new)


def test_archer_forgets_the_oldest_turns_and_resumes_with_the_rest(tmp_path):
    policy = make_engine(top_layers=1)
    critic, resumed = (make_critic("archer", policy, steps=2, turns=2, capacity=3) for _ in range(2))
    critic.update([episode_of([0.0, 1.0], A, B, id="old"), episode_of([1.0], C, id="kept")], means_of(policy))
    critic.fit([], 0, 0)
    critic.save(tmp_path / "critic")
    resumed.restore(tmp_path / "critic")
    new = [episode_of([0.0, 2.0], A, B, id="new")]
    assert resumed.update(new, means_of(policy)) == pytest.approx(critic.update(new, means_of(policy)))
    assert [episode.id for episode in resumed.replay_buffer] == ["kept", "new"]
