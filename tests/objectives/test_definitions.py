"""Each loss and its gradient against its definition, written out token by token on the plain model."""

import itertools
import math
import random

import numpy as np
import pytest
from support.losses import PAIRS, SHAPES, case, check, engines, mean, surrogate, tokens_of, turns_of
from support.models import gradient
from support.registered import loaded
from torch.nn.functional import logsigmoid

from saltus import Call, Episode, Step
from saltus.credit import Credit
from saltus.objectives.objective import Objective, Term
from saltus.recipe.schema import TrainSettings
from saltus.train.learner import Learner

BUILT_IN = loaded("objective")


def test_the_splits_part_a_steps_calls_and_a_pairs_sides():
    owners = [
        (i, k) for i, steps in enumerate(SHAPES) for k, step in enumerate(steps) for o in step if "s" in o
    ]
    calls = [call for e, _ in case()[1] for step in e.steps for call in step.calls if call.scored]
    for engine in engines()[1:]:
        parts = []
        for indices, scores in engine.micro_batches(calls):
            scores.logprobs.sum().backward()
            parts.append({owners[index] for index in indices})
        assert sum((0, 0) in part for part in parts) > 1 or sum((2, 1) in part for part in parts) > 1
        assert any(len({0, 1} & {i for i, _ in part}) == 1 for part in parts)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"clip": 0.1, "clip_high": 0.28, "dual_clip": 1.5},
        {"span": "turn"},
        {"span": "episode", "clip": 0.1, "clip_high": 0.15, "dual_clip": 1.2},
        {"keep_gradient": True, "clip": 10, "clip_high": 0.2},
        {"keep_gradient": True, "span": "turn"},
        {"correct": "token"},
        {"correct": "turn"},
        {"correct": "turn", "correction_cap": 1.0},
        {"correct": "episode", "span": "turn"},
    ],
    ids=str,
)
def test_clipped(settings):
    metrics = check("clipped", settings, mean(surrogate(t, **settings)[0] for t in tokens_of()))
    assert 0.1 < metrics["clipped"] < 0.9 and metrics.get("dual_clipped", 1) > 0


@pytest.mark.parametrize("settings", [{"span": "turn"}, {"dual_clip": 1.5}, {"correct": "token"}], ids=str)
def test_calm_above_divides_by_the_norm_of_the_lost_gradient(settings):
    loss, lost = map(mean, zip(*(surrogate(t, **settings) for t in tokens_of()), strict=True))
    norm = gradient(lost, case()[0].parameters()).norm().item()
    check("clipped", {**settings, "calm_above": norm / 3}, loss / 3)


def test_calm_above_never_lengthens_the_step():
    check("clipped", {"calm_above": 1e3}, mean(surrogate(t)[0] for t in tokens_of()))


AGGREGATIONS = {
    "token_mean": lambda loss: mean(map(loss, tokens_of())),
    "step_mean": lambda loss: mean(mean(map(loss, turn)) for i in range(4) for turn in turns_of(i)),
    "turn_mean": lambda loss: mean(mean(mean(map(loss, turn)) for turn in turns_of(i)) for i in range(4)),
    "episode_mean": lambda loss: mean(mean(map(loss, tokens_of(i))) for i in range(4)),
    "episode_sum": lambda loss: sum(map(loss, tokens_of())) / 4,
    "episode_constant": lambda loss: sum(map(loss, tokens_of())) / (4 * 11),
    "constant": lambda loss: sum(map(loss, tokens_of())) / 11,
}


@pytest.mark.parametrize("name", AGGREGATIONS)
def test_aggregation(name):
    check("clipped", {}, AGGREGATIONS[name](lambda t: surrogate(t)[0]), aggregation=name, length=11)


@pytest.mark.parametrize(
    ("name", "settings", "loss"),
    [
        ("kl", {}, lambda t: (t.reference - t.now).exp() + t.now - t.reference - 1),
        ("kl", {"estimator": "k2"}, lambda t: (t.now - t.reference) ** 2 / 2),
        ("entropy", {}, lambda t: -t.entropy),
        ("imitation", {}, lambda t: -t.advantage * t.now),
        ("imitation", {"weighting": "positive"}, lambda t: -max(t.advantage, 0) * t.now),
        (
            "imitation",
            {"weighting": "exp", "beta": 0.2},
            lambda t: -min(math.exp(5 * t.advantage), 20) * t.now,
        ),
    ],
)
def test_terms_over_tokens(name, settings, loss):
    check(name, settings, mean(map(loss, tokens_of())))


def score(episode, weights=(1, 1, 1)):
    return sum(weights[t.turn] * (t.now - t.reference) for t in tokens_of(episode))


def lead(a, b, of_three=(1, 1, 1), of_two=(1, 1)):
    """Each chosen episode has three turns, and each rejected one two."""
    return score(a, of_three) - score(b, of_two)


def likelihood(episode):
    return mean(t.now for t in tokens_of(episode))


def odds(episode):
    return (likelihood(episode).exp() / (1 - likelihood(episode).exp())).log()


def moved(episode):
    return sum(t.now - t.sampler for t in tokens_of(episode))


OVER_PAIRS = {
    "dpo": ("preference", {}, lambda a, b, gap: -logsigmoid(0.1 * lead(a, b))),
    "dmpo": (
        "preference",
        {"turns": "dmpo", "gamma": 0.5},
        lambda a, b, gap: -logsigmoid(0.1 * lead(a, b, (1, 3 / 7, 1 / 7), (1, 1 / 3))),
    ),
    "dmpo_flat": (
        "preference",
        {"turns": "dmpo_flat", "gamma": 0.5},
        lambda a, b, gap: -logsigmoid(0.1 * lead(a, b, (1, 6 / 7, 4 / 7), (1, 2 / 3))),
    ),
    "diatool": (
        "preference",
        {"turns": "diatool", "gamma": 0.5, "beta": 0.5, "margin": 1.0},
        lambda a, b, gap: -logsigmoid(0.5 * (lead(a, b, (7 / 17, 6 / 17, 4 / 17), (0.6, 0.4)) - 2)),
    ),
    "reverse": (
        "preference",
        {"margin_per_gap": 0.05},
        lambda a, b, gap: -logsigmoid(0.1 * lead(a, b) - 0.05 * gap),
    ),
    "per_token": (
        "preference",
        {"per_token": True},
        lambda a, b, gap: -logsigmoid(0.1 * (score(a) / len(tokens_of(a)) - score(b) / len(tokens_of(b)))),
    ),
    "likelihood": (
        "preference",
        {"likelihood": 0.01},
        lambda a, b, gap: -logsigmoid(0.1 * lead(a, b)) - 0.01 * likelihood(a),
    ),
    "orpo": ("odds_ratio", {}, lambda a, b, gap: -likelihood(a) - 0.1 * logsigmoid(odds(a) - odds(b))),
    "irepo": ("regression", {"beta": 0.1}, lambda a, b, gap: (0.1 * lead(a, b) - gap) ** 2),
    "refuel": (
        "regression",
        {"anchor": "sampler", "scale": 3},
        lambda a, b, gap: (moved(a) - moved(b) - 3 * gap) ** 2,
    ),
}


@pytest.mark.integration
@pytest.mark.parametrize("method", OVER_PAIRS)
def test_terms_over_pairs(method):
    name, settings, loss = OVER_PAIRS[method]
    check(name, settings, mean(loss(*pair) for pair in PAIRS))


def pair_of(prompt, group="pair"):
    steps = {"chosen": Call(prompt, (3, 4, 5), "ddd"), "rejected": Call(prompt, (6, 7), "dd")}
    return [
        (
            Episode(
                "t", (Step("", "", calls=(call,)),), group=group, metadata={"pair": {"side": side, "gap": 1}}
            ),
            Credit(np.ones(1)),
        )
        for side, call in steps.items()
    ]


@pytest.mark.parametrize(("name", "passes"), [("odds_ratio", 1), ("preference", 2)])
def test_a_pairs_prefix_is_computed_once_by_the_policy_and_once_by_a_reference(name, passes):
    network = (engine := engines()[0]).network
    network.computed = 0
    Objective([Term(BUILT_IN[name])]).backward(engine, pair_of(tuple(range(10, 60))))
    assert network.computed == passes * (50 + 2 + 1)


@pytest.mark.parametrize("name", ["preference", "odds_ratio", "regression", "turn_ranking"])
def test_without_a_pair_the_loss_and_gradient_are_zero(name):
    (engine := engines()[0]).model.zero_grad()
    assert Objective([Term(BUILT_IN[name])]).backward(engine, pair_of((9,))[:1])["loss"] == 0
    assert not any(weight.grad.any() for weight in engine.parameters.values())


@pytest.mark.parametrize("lost", [0, 1], ids=["all whole", "one side was left out"])
def test_minibatches_never_part_a_pair(lost):
    batch, seen = [side for group in "abcde" for side in pair_of((9,), group)][lost:], []
    for count, seed in itertools.product(range(2, 8), range(4)):
        learner = Learner(
            engines()[0], Objective([Term(BUILT_IN["preference"])]), TrainSettings(minibatches=count)
        )
        learner.step = lambda part, progress: seen.append([episode.group for episode, _ in part])
        seen.clear()
        learner.learn(random.Random(seed).sample(batch, len(batch)), seed=seed)
        assert sum(map(len, seen)) == len(batch) and sum(len(set(part)) for part in seen) == 5
        assert sum(map(bool, seen)) == min(count, 5)
