"""Each loss and its gradient against its definition, written out token by token on the plain model."""

import copy
import functools
import itertools
import math
import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from support.models import gradient, make_engine, nudge, plain_scores, random_model, relative_error
from support.registered import loaded
from torch.nn.functional import logsigmoid

from saltus import Call, Episode, Step
from saltus.credit import Credit
from saltus.methods.dpo.loss import turn_weights
from saltus.objectives.objective import Objective, Term
from saltus.recipe.schema import TrainSettings
from saltus.train.learner import Learner

BUILT_IN = loaded("objective")

SPLITS = ({}, {"batch_tokens": 14}, {"batch_tokens": 20, "share_prefixes": False})
# For each episode and step, the origins of each call. Episodes 0 and 1 are a pair, and so are 2 and 3.
SHAPES = [[["ss", "sfs"], ["s"], ["sss"]], [["sss"], ["ss"]], [["s"], ["ss", "s"], ["ss"]], [["ssss"], ["f"]]]
REWARDS = [[0.0, 1.0, 0.5], [3.0, 0.0], [6.0, -1.0, -0.999], [0.0, 1.0]]
PAIRS = [(0, 1, 2.0), (2, 3, 0.5)]


@dataclass
class Token:
    episode: int
    turn: int
    now: torch.Tensor
    entropy: torch.Tensor
    reference: float
    sampler: float
    rescored: float
    hindsight: float
    usual: float
    advantage: float
    scale: float


@functools.cache
def engines():
    """One for each split, all a step away from their reference."""
    made = [make_engine(random_model(num_hidden_layers=2), **split) for split in SPLITS]
    for engine in made:
        engine.keep_reference()
        nudge(engine, 0.02)
    return made


@functools.cache
def case():
    """The plain model, an off-policy batch, and its tokens."""
    draw, reference = random.Random(4), random_model(num_hidden_layers=2)
    model, batch, tokens = copy.deepcopy(reference), [], []
    model.load_state_dict(engines()[0].model.state_dict())
    for i, shape in enumerate(SHAPES):
        seen, steps, advantages = (7 + i // 2,) * 6, [], []
        scales, drift = [draw.uniform(0.7, 1.3) for _ in shape], (0.3, -0.3, 0.1, 0.5)[i]
        for k, calls in enumerate(shape):
            made, usual = [], math.nan if (i, k) == (0, 1) else draw.uniform(3, 7)
            advantages.append([])
            for origins in calls:
                reply = tuple(draw.choices(range(1, 300), k=len(origins)))
                call = Call(seen + tuple(draw.choices(range(1, 300), k=4)), reply, origins, temperature=0.8)
                seen, numbers = call.prompt + reply, np.zeros((3, len(reply)))
                for n, at in enumerate(call.scored):
                    if not n:
                        (now, entropies), before = (
                            plain_scores(model, [call]),
                            plain_scores(reference, [call]),
                        )
                    old = now[n].item() - draw.gauss(drift, 0.5)
                    told = math.nan if i % 2 == 0 else old + draw.gauss(0, 0.3)
                    numbers[:, at] = old, old + draw.gauss(0.1, 0.4), told
                    advantages[k].append(0.0 if (i, k) == (0, 1) else draw.gauss(0, 1))
                    facts = (
                        before[0][n].item(),
                        *numbers[:, at].tolist(),
                        usual,
                        advantages[k][-1],
                        scales[k],
                    )
                    tokens.append(Token(i, k, now[n], entropies[n], *facts))
                old, rescored, told = map(tuple, numbers.tolist())
                made.append(replace(call, logprobs=old, signals={"rescored": rescored, "hindsight": told}))
            signals = {"usual_entropy": usual, "gain": -REWARDS[i][k]}
            steps.append(Step("", "", REWARDS[i][k], signals=signals, calls=tuple(made)))
        pair = {"side": ("chosen", "rejected")[i % 2], "gap": PAIRS[i // 2][2]}
        credit = Credit(
            np.zeros(len(shape)),
            token_advantages=list(map(np.array, advantages)),
            clip_scales=np.array(scales),
        )
        batch.append((Episode("task", tuple(steps), group=str(i // 2), metadata={"pair": pair}), credit))
    return model, batch, tokens


def tokens_of(episode=None, turn=None):
    return [t for t in case()[2] if episode in (None, t.episode) and turn in (None, t.turn)]


def mean(values):
    values = list(values)
    return sum(values) / len(values)


def check(name, settings, loss, progress=0.0, batch=None, **objective):
    """However the batch is split. Gives the metrics."""
    expected = gradient(loss, case()[0].parameters())
    for engine in engines():
        engine.model.zero_grad()
        ours = Objective([Term(BUILT_IN[name], 1.0, settings)], **objective)
        metrics = ours.backward(engine, batch or case()[1], progress)
        assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-5)
        found = torch.cat([weight.grad.flatten() for weight in engine.parameters.values()])
        assert relative_error(found, expected) < 2e-4
    return metrics


def test_the_splits_part_a_steps_calls_and_a_pairs_sides():
    owners = [
        (i, k) for i, steps in enumerate(SHAPES) for k, own in enumerate(steps) for o in own if "s" in o
    ]
    calls = [call for e, _ in case()[1] for step in e.steps for call in step.calls if call.scored]
    for engine in engines()[1:]:
        parts = []
        for indices, scores in engine.micro_batches(calls):
            scores.logprobs.sum().backward()
            parts.append({owners[index] for index in indices})
        assert sum((0, 0) in part for part in parts) > 1 or sum((2, 1) in part for part in parts) > 1
        assert any(len({0, 1} & {i for i, _ in part}) == 1 for part in parts)


def surrogate(
    t,
    clip=0.2,
    clip_high=None,
    dual_clip=None,
    span="token",
    keep_gradient=False,
    correct=None,
    correction_cap=2,
):
    """The token's loss, and the part of its unclipped loss whose gradient is removed."""
    spans = {"token": [t], "turn": tokens_of(t.episode, t.turn), "episode": tokens_of(t.episode)}
    change = mean(u.now.item() - (u.rescored if correct else u.sampler) for u in spans[span])
    ratio, gain = (t.now - t.now.detach() + change).exp(), t.advantage
    held = ratio.clamp(1 - clip * t.scale, 1 + (clip_high or clip) * t.scale)
    loss = -held.detach() * gain * t.now if keep_gradient else max(-gain * ratio, -gain * held)
    if dual_clip and gain < 0:
        loss = min(loss, torch.tensor(-gain * dual_clip))
    weight = (
        min(math.exp(sum(u.rescored - u.sampler for u in spans[correct])), correction_cap) if correct else 1
    )
    return weight * loss, weight * -gain * ratio * (loss != -gain * ratio)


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


def turns_of(episode):
    return [own for turn in range(3) if (own := tokens_of(episode, turn))]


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


@pytest.mark.parametrize(
    ("epoch", "weight"), [(30, 1 - 0.2 * (1 - math.exp(-2 * 30 / 75))), (120, 0.8 * math.exp(-3 * 45 / 75))]
)
def test_the_corridor_has_a_gradient_on_both_sides_and_none_without_a_history(epoch, weight):
    above = [t.entropy - 1.1 * t.usual for t in tokens_of() if t.entropy > 1.1 * t.usual]
    below = [0.9 * t.usual - t.entropy for t in tokens_of() if t.entropy < 0.9 * t.usual]
    assert above and below
    check("corridor", {"low": 0.9, "high": 1.1}, weight * sum(above + below) / len(tokens_of()), epoch / 150)


def test_distil():
    leads = [t.hindsight - t.now for t in tokens_of(1) + tokens_of(3)]
    check("distil", {}, sum(lead / (1 + math.exp(-5 * lead.item())) for lead in leads) / len(tokens_of()))


def test_fading_imitation_keeps_reasoning_and_leaves_the_policys_own_tokens_alone():
    call = Call((5, 6), (7, 8, 9), "ddd", signals={"reasoning": (1, 0, 0)})
    shown = (Episode("task", (Step("", "", calls=(call,)),)), Credit(np.zeros(1)))
    a, b, c = plain_scores(case()[0], [call])[0]
    check("fading_imitation", {}, -(a + 0.25 * (b + c)) / 3, 0.75, [*case()[1], shown])


def test_turn_weights_worked_by_hand():
    assert turn_weights("dmpo", 3, 0.7) == pytest.approx([1, 0.5434, 0.2237], abs=1e-4)
    assert turn_weights("diatool", 3, 0.5) == pytest.approx([7 / 17, 6 / 17, 4 / 17])
    assert turn_weights("dmpo", 3, 1) == pytest.approx([1, 2 / 3, 1 / 3])
    assert turn_weights("diatool", 3, 1) == pytest.approx([3 / 6, 2 / 6, 1 / 6])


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


@pytest.mark.parametrize("method", OVER_PAIRS)
def test_terms_over_pairs(method):
    name, settings, loss = OVER_PAIRS[method]
    check(name, settings, mean(loss(*pair) for pair in PAIRS))


@pytest.mark.parametrize(("settings", "sign"), [({}, 1), ({"pairs": 1}, 1), ({"by": "gain"}, -1)], ids=str)
def test_turn_ranking(settings, sign):
    losses = []
    for i in range(3):  # The last episode decides in one turn only.
        paid = [sign * reward for reward in REWARDS[i]]
        psi = [0.05 * sum(t.now - t.reference for t in turn) for turn in turns_of(i)]
        discount = [1 / math.log(1 + sum(other >= own for other in psi)) for own in psi]
        pairs = sorted((paid[w] - paid[v], w, v) for w, v in itertools.permutations(range(len(paid)), 2))
        for gap, w, v in pairs[-settings.get("pairs", 6) :]:
            weight = np.clip(abs((2 ** paid[w] - 2 ** paid[v]) * (discount[w] - discount[v])), 0.01, 5)
            losses += [-float(weight) * logsigmoid(psi[w] - psi[v])] if gap > 0 else []
    check("turn_ranking", settings, mean(losses))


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
