"""Critics against the plain model, row by row, and their losses written out."""

import copy
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.games import Talk
from support.models import (
    gradient,
    make_engine,
    nudge,
    plain_scores,
    random_calls,
    random_model,
    relative_error,
    sample,
    twin,
)
from support.registered import loaded
from torch.nn.functional import logsigmoid

from saltus import Call, Episode, SaltusError, Step
from saltus.credit import Credit
from saltus.engine.generation import Request
from saltus.methods.archer import critic as off_policy
from saltus.objectives.objective import Objective, Term
from saltus.objectives.terms import imitation
from saltus.recipe.kinds import CriticSettings
from saltus.recipe.schema import TrainSettings
from saltus.rollout import Arena, RolloutSettings
from saltus.signals import Means
from saltus.train.critic import CriticContext
from saltus.train.learner import Learner

BUILT_IN = loaded("critic")

CALLS = random_calls(0, count=5)
TRAIN = TrainSettings(learning_rate=0.01, max_grad_norm=1e9)
every_split = pytest.mark.parametrize(
    "split", [{}, {"batch_tokens": 8}, {"batch_tokens": 8, "share_prefixes": False}], ids=str
)


def make_critic(kind, policy, shared=None, **settings):
    shop = CriticContext(policy, policy.model_settings, TRAIN, CriticSettings(**shared or {}), 1)
    return BUILT_IN[kind](shop, **settings)


def means_of(policy, update=1):
    return Means(Arena(policy, Talk, settings=RolloutSettings(reply_tokens=2)), None, {}, update)


def episode_of(rewards, *calls, **fields):
    """A step for each call; None makes one without."""
    steps = (Step("", "", r, calls=(call,) if call else ()) for r, call in zip(rewards, calls, strict=True))
    return Episode("task", tuple(steps), **fields)


class Plain:
    """A copy of a critic as it is now, which computes one whole row for each value."""

    def __init__(self, engine, folder=None):
        self.model, self.head = twin(engine, random_model(), folder), copy.deepcopy(engine.network.value_head)
        named = dict([*self.model.named_parameters(), *self.head.named_parameters("value_head")])
        self.weights = [named[name] for name in engine.parameters]

    def __call__(self, ids):
        row = torch.tensor([ids], device=self.model.device)
        state = self.model(input_ids=row, output_hidden_states=True).hidden_states[-1][0, -1]
        return self.head.weight @ (4 * state / state.norm()) + self.head.bias


def watch(critic):
    """The gradient of each of its optimiser steps."""
    seen, weights = [], critic.engine.parameters.values()
    critic.learner.before_step = lambda: seen.append(torch.cat([w.grad.flatten() for w in weights]))
    return seen


def assert_loss(metrics, seen, loss, weights):
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert relative_error(seen[-1], gradient(loss, weights)) < 2e-4


def with_values(critic, episode, noise=0.0):
    """Also gives targets: for each scored token of the first step, and the first of every other."""
    draw, steps, targets = random.Random(0), [], []
    for step, values in zip(episode.steps, critic.score([episode])[0], strict=True):
        left = iter(value + draw.gauss(0, noise) for value in values)
        calls = tuple(replace(c, signals={"value": tuple(next(left) for _ in c.reply)}) for c in step.calls)
        count = 1 if steps else sum(len(call.scored) for call in calls)
        targets.append(np.array([draw.gauss(0, 1) for _ in range(count)]))
        steps.append(replace(step, calls=calls))
    return replace(episode, steps=tuple(steps)), Credit(np.ones(len(steps)), value_targets=targets)


EPISODE = Episode("task", tuple(Step("", "", 0.0, calls=tuple(CALLS[at : at + 2])) for at in (0, 2, 4)))


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("top_layers", [None, 1])
def test_a_sibling_shares_what_is_frozen_and_neither_changes_the_other(lora_rank, top_layers, tmp_path):
    policy = make_engine(lora_rank=lora_rank, top_layers=top_layers, batch_tokens=16)
    critic = make_critic("values", policy)
    for (name, ours), theirs in zip(
        policy.model.named_parameters(), critic.engine.model.parameters(), strict=True
    ):
        assert torch.equal(ours, theirs)
        assert (ours.data_ptr() == theirs.data_ptr()) == (name not in policy.parameters)

    @torch.no_grad()
    def outputs():
        return policy.score(CALLS).logprobs, critic.engine.values(CALLS)

    first, batch = outputs(), [with_values(critic, EPISODE)]
    critic.engine.values_after([call.prompt for call in CALLS])  # This fills its own cache.
    critic.fit(batch, 0, 0)
    second = outputs()
    Learner(policy, Objective([Term(imitation)]), TRAIN).learn(batch)
    third = outputs()
    assert [torch.equal(a, b) for a, b in zip(first, second, strict=True)] == [True, False]
    assert [torch.equal(a, b) for a, b in zip(second, third, strict=True)] == [False, True]

    plain, states = (
        Plain(critic.engine, tmp_path),
        [c.prompt + c.reply[:at] for c in CALLS for at in c.scored],
    )
    expected = torch.stack(list(map(plain, states)))
    assert relative_error(third[1], expected) < 1e-4
    assert relative_error(critic.engine.values_after(states), expected) < 1e-4


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_sibling_does_not_compute_the_frozen_layers_again(lora_rank):
    policy, passes = make_engine(lora_rank=lora_rank, top_layers=1), []
    critic = make_critic("values", policy)
    for engine in (policy, critic.engine):
        engine.network.decoder.layers[0].mlp.register_forward_hook(lambda *_: passes.append(1))
    policy.score(CALLS)
    assert len(passes) == 1
    critic.fit([with_values(critic, EPISODE)], 0, 0)
    critic.score([EPISODE])
    assert len(passes) == 1


def test_values_after_sequences_that_do_not_fit_in_the_cache():
    engine = make_critic("values", make_engine(cache_tokens=16)).engine
    sequences = [tuple(range(start, start + length)) for start, length in [(1, 10), (2, 10), (3, 20)]]
    assert (
        relative_error(engine.values_after(sequences), torch.stack([*map(Plain(engine), sequences)])) < 1e-4
    )


@pytest.mark.parametrize(
    "settings",
    [{}, {"batch_tokens": 8, "share_prefixes": False}, {"batch_tokens": 8, "lora_rank": 2, "top_layers": 2}],
    ids=str,
)
def test_the_clipped_loss_of_values(settings, tmp_path):
    critic = make_critic("values", make_engine(**settings), clip=0.2)
    (episode, credit), plain, seen = (
        with_values(critic, EPISODE, 0.5),
        Plain(critic.engine, tmp_path),
        watch(critic),
    )
    errors = []
    for step, targets in zip(episode.steps, credit.value_targets, strict=True):
        for (call, at), target in zip(
            ((c, at) for c in step.calls for at in c.scored), targets, strict=False
        ):
            value, old = plain(call.prompt + call.reply[:at])[0], call.signals["value"][at]
            errors.append(((value - target) ** 2, (old + (value - old).clamp(-0.2, 0.2) - target) ** 2))
    assert 0 < sum(held > free + 1e-3 for free, held in errors) < len(errors)
    loss = sum(map(max, errors)) / len(errors) / 2
    assert_loss(critic.fit([(episode, credit)], 0, 0), seen, loss, plain.weights)


A, B, C = Call((5, 6), (7, 8), "ss"), Call((5, 6, 7, 8, 9), (10, 11, 12), "sfs"), Call((5, 6), (13, 14), "fs")


@every_split
def test_archers_loss_targets_and_lead(split, monkeypatch):
    critic = make_critic("archer", policy := make_engine(**split), gamma=0.9, tau=0.25, steps=1, turns=3)
    slow, seen, means = Plain(critic.engine), watch(critic), means_of(policy)
    nudge(critic.engine)
    plain = Plain(critic.engine)
    monkeypatch.setattr(means.draw, "choices", lambda known, k: known)
    monkeypatch.setattr(
        off_policy, "again", lambda _, calls, draw: [replace(c, reply=(99, 98)) for c in calls]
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
        for found, old, new in zip(
            critic.engine.parameters.values(), slow.weights, learnt.weights, strict=True
        ):
            torch.testing.assert_close(found, 0.75 * old + 0.25 * new)


def test_archer_forgets_the_oldest_turns_and_resumes_with_the_rest(tmp_path):
    policy = make_engine(top_layers=1)
    critic, resumed = (make_critic("archer", policy, steps=2, turns=2, capacity=3) for _ in range(2))
    critic.update([episode_of([0.0, 1.0], A, B, id="old"), episode_of([1.0], C, id="kept")], means_of(policy))
    critic.save(tmp_path / "critic")
    resumed.restore(tmp_path / "critic")
    new = [episode_of([0.0, 2.0], A, B, id="new")]
    assert resumed.update(new, means_of(policy)) == pytest.approx(critic.update(new, means_of(policy)))
    assert [episode.id for episode in resumed.replay_buffer] == ["kept", "new"]


@every_split
def test_ivo_learns_the_return_after_each_decision_and_steers_by_it(split):
    critic = make_critic("ivo", policy := make_engine(**split), beta=30.0, top_k=3)
    plain, seen, last = Plain(critic.engine), watch(critic), Call((5,), (6, 7, 0), "sff")
    played = [episode_of([0.5, 2.0], A, B), episode_of([-1.0], last), episode_of([None], C)]
    wanted = [(A, 1, 2.5), (A, 2, 2.5), (B, 1, 2), (B, 3, 2), (last, 1, -1), (last, 3, -1)]
    loss = sum((plain(call.prompt + call.reply[:count])[0] - paid) ** 2 for call, count, paid in wanted) / 6
    assert_loss(
        critic.fit([(own, Credit(np.ones(len(own.steps)))) for own in played], 0, 0),
        seen,
        loss,
        plain.weights,
    )

    [call], learnt = sample(policy, [Request((5, 6), 0, 1)]), Plain(critic.engine)
    logits, tokens = (
        random_model()(torch.tensor([[5, 6]], device=policy.network.device)).logits[0, -1].topk(3)
    )
    expected = (logits + 30 * torch.cat([learnt((5, 6, token)) for token in tokens.tolist()])).log_softmax(0)
    assert call.logprobs[0] == pytest.approx(expected[tokens == call.reply[0]].item(), abs=1e-3)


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
    leads = [value for own in critic.score(played) for value in own]
    assert leads == pytest.approx([lead(model, call).item() for call in (c, a, b)], abs=1e-4)
    with pytest.raises(SaltusError, match="no detail 'answer'"):
        critic.score([episode_of([0.0], A)])


def test_a_separate_critic_has_its_own_weights_and_learns():
    policy = make_engine(deterministic=True)
    critic = make_critic("values", policy, {"model": "tiny-16x1", "learning_rate": 0.02})
    assert critic.engine.network.config.hidden_size == 16 and critic.engine.deterministic
    words = episode_of([0.0, 1.0], A, B)
    losses = [critic.fit([with_values(critic, words)], 0, 0) for _ in range(8)]
    assert losses[-1]["loss"] < 0.7 * losses[0]["loss"] and losses[0]["learning_rate"] == 0.02
    assert policy.version == 0


def test_a_separate_critic_with_another_vocabulary_is_refused(tmp_path):
    other = make_engine()
    other.template.tokenizer.add_tokens(["another"])
    other.save(tmp_path)
    with pytest.raises(SaltusError, match="same vocabulary"):
        make_critic("values", make_engine(), {"model": str(tmp_path)})


def test_the_policy_waits_out_the_critics_head_start():
    critic = make_critic("values", policy := make_engine(top_layers=1), {"head_start": 2})
    settings = TRAIN.model_copy(update={"updates": 3})
    learner = Learner(policy, Objective([Term(imitation)]), settings, critic=critic)
    for update in range(3):
        learner.learn([with_values(critic, EPISODE)], update / 3)
    assert (critic.engine.version, policy.version) == (3, 1)
