"""SWEET-RL as it ships, and its critic against the plain model."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.critics import A, B, C, assert_loss, episode_of, every_split, make_critic, means_of, watch
from support.games import calls_of
from support.losses import softplus, worked
from support.models import make_engine, nudge, plain_scores, random_model, twin
from support.selections import pairs_in, played, said
from support.shipped import shipped
from torch.nn.functional import logsigmoid

from saltus import SaltusError
from saltus.credit import Credit
from saltus.methods.sweet_rl import selection


def test_the_actor_learns_by_dpo_and_a_little_likelihood():
    recipe = shipped("sweet_rl")
    loss, _ = worked(recipe.objective.build(), [[[0.5, 0.3]], [[-0.2]]])
    assert loss == pytest.approx(softplus(-0.1) + 0.01 * 0.6)
    assert (recipe.critic.name, recipe.select.name) == ("sweet", "by_critic")


def test_the_critic_pairs_its_better_half_with_its_worse():
    episodes, means = played()
    means = replace(
        means, critic=SimpleNamespace(score=lambda tried: [[index % 6] for index in range(len(tried))])
    )
    for chosen, rejected, gap in pairs_in(selection.by_critic(episodes, means, states=2, tries=6)):
        assert calls_of(chosen)[0].prompt == calls_of(rejected)[0].prompt and 1 <= gap <= 5
    means = replace(means, critic=SimpleNamespace(score=lambda tried: [[len(*said(item))] for item in tried]))
    for chosen, rejected, gap in pairs_in(selection.by_critic(episodes, means, states=4, tries=6)):
        assert len(*said(chosen)) - len(*said(rejected)) == gap > 0


@every_split
def test_sweet_is_told_the_answer_prefers_the_better_episode_and_then_stays(split):
    critic = make_critic("sweet", policy := make_engine(**split), {"head_start": 1}, beta=0.5)
    nudge(critic.engine)
    seen, reference, encode = watch(critic), random_model(), policy.template.encode
    ours = [replace(call, prompt=encode("<|user|>") + call.prompt) for call in (A, B, C)]
    a, b, c = (replace(call, prompt=encode("<|user|>answer: 42\n\n") + call.prompt) for call in (A, B, C))
    known = {"metadata": {"answer": 42}}
    played = [episode_of([0.0], ours[2], **known), episode_of([0.0, 1.0], *ours[:2], **known)]

    def lead(model, *calls):
        return (plain_scores(model, calls)[0] - plain_scores(reference, calls)[0]).mean()

    model = twin(critic.engine, reference, None)
    loss = -logsigmoid(0.5 * (lead(model, a, b) - lead(model, c)))
    assert_loss(critic.update(played, means_of(policy)), seen, loss, model.parameters())
    model = twin(critic.engine, reference, None)
    assert critic.update(played, means_of(policy, update=2)) == {}
    assert critic.fit([(e, Credit(np.ones(len(e.steps)))) for e in played], 0, 0) == {}
    leads = [value for item in critic.score(played) for value in item]
    assert leads == pytest.approx([lead(model, call).item() for call in (c, a, b)], abs=1e-4)
    with pytest.raises(SaltusError, match="no detail 'answer'"):
        critic.score([episode_of([0.0], A)])
