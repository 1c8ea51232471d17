import math
import random
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch
from support.models import (
    gradient,
    make_engine,
    nudge,
    plain_scores,
    random_calls,
    random_model,
    relative_error,
)

from saltus import Call, Episode, SaltusError, Step
from saltus.credit import Credit
from saltus.objectives import Tokens
from saltus.objectives.examples import Aggregation, examples_of
from saltus.objectives.objective import Objective, Term
from saltus.objectives.terms import clipped, entropy, imitation, kl
from saltus.recipe.schema import TrainSettings
from saltus.train.learner import Learner


def by_call(tokens):
    """A term that ties a call's tokens together."""
    together = (tokens.calls[:, None] == tokens.calls).float()
    return (together @ tokens.logprobs / together.sum(1)) ** 2


ALL_TERMS = [Term(clipped), Term(kl, 0.1), Term(entropy, 0.05), Term(by_call, 0.01)]


def adapted(**settings):
    """An engine whose adapter has moved away from its reference."""
    engine = make_engine(lora_rank=2, **settings)
    engine.keep_reference()
    nudge(engine, seed=1)
    return engine


def tokens_with(**given):
    names = ("logprobs", "old_logprobs", "advantages", "calls", "entropies", "reference_logprobs")
    return Tokens(**dict.fromkeys(names) | {name: torch.as_tensor(value) for name, value in given.items()})


def test_clipping_worked_by_hand():
    logprobs = torch.tensor([1.5, 1.25, 0.5, 0.5, 1.5]).log().requires_grad_()
    tokens = tokens_with(logprobs=logprobs, old_logprobs=[0.0] * 5, advantages=[2.0, 2, 2, -1, -1])
    losses = clipped(tokens, clip=0.2, clip_high=0.3)
    assert losses.tolist() == pytest.approx([-2.6, -2.5, -1, 0.8, 1.5])
    assert gradient(losses.sum(), [logprobs]).tolist() == pytest.approx([0, -2.5, -1, 0, 1.5])
    assert tokens.metrics["clipped"].tolist() == [True, False, False, True, False]


def test_kl_worked_by_hand():
    losses = kl(tokens_with(logprobs=[-1.0, -1.0], reference_logprobs=[-1.0, -1 + math.log(2)]))
    assert losses.tolist() == pytest.approx([0, 1 - math.log(2)])


def episode_of(*sizes, valid=True):
    calls = [Call((5, n + 6), (9,) * size, "s" * size, (-5.0,) * size) for n, size in enumerate(sizes)]
    return Episode("task", tuple(Step("", "", 0.0, valid=valid, calls=(call,)) for call in calls))


@pytest.mark.pitfall(26)
@pytest.mark.parametrize(
    ("aggregation", "weights"),
    [
        ("token_mean", [1 / 8, 1 / 8, 1 / 8]),
        ("step_mean", [1 / 3, 1 / 9, 1 / 12]),
        ("episode_mean", [1 / 8, 1 / 8, 1 / 8]),
        ("episode_sum", [1 / 2, 1 / 2, 1 / 2]),
    ],
)
def test_an_episode_without_advantage_counts_in_the_denominator(aggregation, weights):
    batch = [(episode_of(1, 3), Credit(np.ones(2))), (episode_of(4), Credit(np.zeros(1)))]
    assert [example.weight for example in examples_of(batch, aggregation, 0)] == pytest.approx(weights)


def test_episode_mean_weighs_episodes_alike():
    batch = [(episode_of(1, 1), Credit(np.ones(2))), (episode_of(6), Credit(np.ones(1)))]
    assert [example.weight for example in examples_of(batch, "episode_mean", 0)] == pytest.approx(
        [1 / 4, 1 / 4, 1 / 12]
    )


@pytest.mark.pitfall(26)
def test_an_episode_without_advantage_still_pays_the_kl_term():
    engine = adapted()
    metrics = Objective([Term(clipped), Term(kl)]).backward(engine, [(episode_of(4), Credit(np.zeros(1)))])
    assert metrics["loss"] == pytest.approx(metrics["kl"]) and metrics["kl"] > 0


def test_token_advantages_weights_and_the_penalty_for_invalid_actions():
    credit = Credit(
        np.array([1.0, 2.0]), token_advantages=[None, np.array([3.0, 4.0])], weights=np.array([1, 0.5])
    )
    first, second = examples_of([(episode_of(2, 2, valid=False), credit)], "token_mean", 0.25)
    assert (first.advantages, second.advantages) == ([0.75, 0.75], [2.75, 3.75])
    assert (first.weight, second.weight) == (1 / 4, 1 / 8)


def random_batch(seed=0):
    """Off-policy, so that clipping acts; uneven lengths; and some steps without advantage."""
    rng, model = random.Random(seed), random_model()
    calls = []
    for call in random_calls(seed):
        old = iter(plain_scores(model, [call])[0].tolist())
        calls.append(
            replace(
                call,
                logprobs=tuple(next(old) + rng.gauss(0, 0.3) if o == "s" else 0.0 for o in call.origins),
            )
        )
    episodes = [
        Episode(f"task {start % 2}", tuple(Step("", "", 0.0, calls=(call,)) for call in calls[start:end]))
        for start, end in [(0, 1), (1, 6), (6, 8), (8, 15)]
    ]
    return [(e, Credit(np.array([rng.choice([0, rng.gauss(0, 1)]) for _ in e.steps]))) for e in episodes]


def gradient_of(engine, objective, batch):
    metrics = objective.backward(engine, batch)
    return metrics, torch.cat([weight.grad.flatten() for weight in engine.parameters.values()])


def test_the_gradient_is_that_of_the_loss_written_out_plainly():
    model, batch = random_model(), random_batch()
    steps = [
        (step.calls[0], a)
        for episode, credit in batch
        for step, a in zip(episode.steps, credit.advantages, strict=True)
    ]
    old = torch.tensor([call.logprobs[index] for call, _ in steps for index in call.scored])
    advantages = torch.tensor([float(a) for call, a in steps for _ in call.scored])
    ratio = (plain_scores(model, [call for call, _ in steps])[0] - old).exp()
    loss = -torch.minimum(advantages * ratio, advantages * ratio.clamp(0.8, 1.2)).mean()
    metrics, actual = gradient_of(make_engine(model), Objective([Term(clipped)]), batch)
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5) and metrics["clipped"] > 0.1
    assert relative_error(actual, gradient(loss, model.parameters())) < 1e-4


@pytest.mark.integration
@pytest.mark.pitfall(37)
@pytest.mark.parametrize("aggregation", get_args(Aggregation))
@pytest.mark.parametrize(
    "settings",
    [{"batch_tokens": 1}, {"batch_tokens": 45}, {"batch_tokens": 70, "share_prefixes": False}],
    ids=str,
)
def test_micro_batches_do_not_change_the_gradient(aggregation, settings):
    objective, batch = Objective(ALL_TERMS, aggregation), random_batch()
    small = adapted(**settings)
    (metrics, actual), (whole, expected) = (gradient_of(e, objective, batch) for e in (small, adapted()))
    assert metrics == pytest.approx(whole, abs=1e-4)
    assert relative_error(actual, expected) < 1e-4


@pytest.mark.pitfall(37)
def test_the_gradient_is_clipped_once_after_accumulation():
    objective, batch, seen = Objective([Term(clipped)]), random_batch(), []
    engine = make_engine(batch_tokens=1)

    def look():
        seen.append(torch.cat([weight.grad.flatten() for weight in engine.parameters.values()]))

    Learner(engine, objective, TrainSettings(max_grad_norm=0.01), before_step=look).learn(batch)
    whole = gradient_of(make_engine(), objective, batch)[1]
    assert relative_error(seen[0], 0.01 * whole / whole.norm()) < 1e-4


@pytest.mark.pitfall(14)
def test_values_at_unscored_positions_do_not_matter():
    def spoil(step):
        [call] = step.calls
        logprobs = tuple(
            value if origin == "s" else math.nan
            for value, origin in zip(call.logprobs, call.origins, strict=True)
        )
        return replace(step, calls=(replace(call, logprobs=logprobs),))

    batch, objective = random_batch(), Objective(ALL_TERMS)
    spoilt = [(replace(episode, steps=tuple(map(spoil, episode.steps))), credit) for episode, credit in batch]
    assert any(math.isnan(value) for e, _ in spoilt for step in e.steps for value in step.calls[0].logprobs)
    (metrics, actual), (clean, expected) = (gradient_of(adapted(), objective, b) for b in (spoilt, batch))
    assert metrics == clean and torch.equal(actual, expected)


def test_minibatches_epochs_and_the_schedule():
    engine = make_engine()
    settings = TrainSettings(epochs=3, minibatches=2, schedule="linear", learning_rate=0.01)
    metrics = Learner(engine, Objective([Term(imitation)]), settings).learn(random_batch(), progress=0.75)
    assert engine.version == 6 and metrics["learning_rate"] == 0.0025
    assert metrics["scored_tokens"] == sum(len(call.scored) for call in random_calls(0))


def test_weight_decay_acts_where_nothing_has_a_loss():
    engine = make_engine()
    before = engine.network.head.weight.detach().clone()
    settings = TrainSettings(learning_rate=0.1, weight_decay=0.5)
    Learner(engine, Objective([Term(clipped)]), settings).learn([(episode_of(2), Credit(np.zeros(1)))])
    torch.testing.assert_close(engine.network.head.weight, before * 0.95)


def test_a_loss_that_is_not_finite_never_reaches_the_weights():
    engine = make_engine()
    nudge(engine)
    learner = Learner(engine, Objective([Term(lambda tokens: tokens.logprobs * math.inf)]), TrainSettings())
    with pytest.raises(SaltusError, match="not finite"):
        learner.learn(random_batch())
    assert all(weight.isfinite().all() for weight in engine.parameters.values())
