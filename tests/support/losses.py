"""Batches on which a loss can be worked out by hand, or token by token on the plain model."""

import copy
import functools
import math
import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from saltus import Call, Episode, Step
from saltus.credit import Credit
from saltus.objectives import Tokens
from saltus.objectives.examples import examples_of
from saltus.objectives.objective import Objective, Term
from support.models import gradient, make_engine, nudge, plain_scores, random_model, relative_error
from support.registered import loaded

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
    rng, reference = random.Random(4), random_model(num_hidden_layers=2)
    model, batch, tokens = copy.deepcopy(reference), [], []
    model.load_state_dict(engines()[0].model.state_dict())
    for i, shape in enumerate(SHAPES):
        seen, steps, advantages = (7 + i // 2,) * 6, [], []
        scales, drift = [rng.uniform(0.7, 1.3) for _ in shape], (0.3, -0.3, 0.1, 0.5)[i]
        for k, calls in enumerate(shape):
            made, usual = [], math.nan if (i, k) == (0, 1) else rng.uniform(3, 7)
            advantages.append([])
            for origins in calls:
                reply = tuple(rng.choices(range(1, 300), k=len(origins)))
                call = Call(seen + tuple(rng.choices(range(1, 300), k=4)), reply, origins, temperature=0.8)
                seen, numbers = call.prompt + reply, np.zeros((3, len(reply)))
                for n, index in enumerate(call.scored):
                    if not n:
                        (now, entropies), before = (
                            plain_scores(model, [call]),
                            plain_scores(reference, [call]),
                        )
                    old = now[n].item() - rng.gauss(drift, 0.5)
                    told = math.nan if i % 2 == 0 else old + rng.gauss(0, 0.3)
                    numbers[:, index] = old, old + rng.gauss(0.1, 0.4), told
                    advantages[k].append(0.0 if (i, k) == (0, 1) else rng.gauss(0, 1))
                    facts = (
                        before[0][n].item(),
                        *numbers[:, index].tolist(),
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
        ours = Objective([Term(loaded("objective")[name], 1.0, settings)], **objective)
        metrics = ours.backward(engine, batch or case()[1], progress)
        assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-5)
        actual = torch.cat([weight.grad.flatten() for weight in engine.parameters.values()])
        assert relative_error(actual, expected) < 2e-4
    return metrics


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
    clamped = ratio.clamp(1 - clip * t.scale, 1 + (clip_high or clip) * t.scale)
    loss = -clamped.detach() * gain * t.now if keep_gradient else max(-gain * ratio, -gain * clamped)
    if dual_clip and gain < 0:
        loss = min(loss, torch.tensor(-gain * dual_clip))
    weight = (
        min(math.exp(sum(u.rescored - u.sampler for u in spans[correct])), correction_cap) if correct else 1
    )
    return weight * loss, weight * -gain * ratio * (loss != -gain * ratio)


def turns_of(episode):
    return [tokens for turn in range(3) if (tokens := tokens_of(episode, turn))]


def softplus(x):
    return math.log1p(math.exp(x))


def worked(objective, log_ratios, advantages=None, *, gap=1.0, rewards=None, **fields):
    """The loss and its gradient in the log-probabilities, with no model.

    `log_ratios` are nested by episode, turn and token, and are to both the sampler and the reference, which
    give every token a log-probability of -1. The first two episodes are a pair. `fields` go to `Tokens`.
    """
    batch = []
    for i, turns in enumerate(log_ratios):
        calls = [Call((1,), (2,) * len(turn), "s" * len(turn)) for turn in turns]
        steps = tuple(Step("", "", rewards and rewards[k], calls=(call,)) for k, call in enumerate(calls))
        pair = {"pair": {"side": ("chosen", "rejected")[i], "gap": gap}} if i < 2 else {}
        credit = Credit(np.full(len(steps), advantages[i] if advantages else 1.0))
        batch.append((Episode("task", steps, group="pair", metadata=pair), credit))
    examples = examples_of(batch, objective.aggregation, 0)
    rows = [(e.episode, e.turn, advantage, e.weight) for e in examples for advantage in e.advantages]
    episodes, turns, advantages, weights = torch.tensor(rows).T
    old = -torch.ones(len(rows))
    logprobs = (old + torch.tensor([x for e in log_ratios for turn in e for x in turn])).requires_grad_()
    tokens = Tokens(logprobs, old, advantages, turns.long(), 0 * old, old, 1.0, episodes.long(), turns.long())
    tokens = replace(tokens, batch=[episode for episode, _ in batch], **fields)
    tokens.gradient_norm = lambda losses: gradient(weights @ losses, [logprobs]).norm().item()
    loss = sum(term(tokens, weights) for term in objective.terms)
    return loss.item(), gradient(loss, [logprobs]).tolist()
