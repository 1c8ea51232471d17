"""The advantage estimator of the method `gae`."""

from typing import Literal

import numpy as np

from saltus.credit import steps
from saltus.credit.contract import Context, Credit, Floats, Fraction, method
from saltus.errors import SaltusError
from saltus.records import Episode, Step

Level = Literal["token", "turn", "both"]


def estimate(rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """Generalised advantage estimation along one sequence, with nothing after its end."""
    surprises = rewards + gamma * np.append(values[1:], 0) - values
    return steps.discount(surprises, np.array([len(values)]), gamma * lam)


@method(
    source="code",
    reference="arXiv:1506.02438; StepPO's and RAGEN's code",
    signals=["value"],
    signal_settings=["token_reward"],
)
def gae(
    episodes: list[Episode],
    context: Context,
    level: Level = "token",
    gamma: Fraction = 1.0,
    lam: Fraction = 1.0,
    turn_gamma: Fraction = 0.95,
    inner_reward: Literal["return", "advantage"] = "return",
    whiten: bool = True,
    token_reward: str | None = None,
) -> list[Credit]:
    """Generalised advantage estimation from a critic's values: over tokens, over turns, or over both in turn.

    With both, each turn's return or advantage is paid at the end of an estimate over its own tokens.
    `token_reward` names a signal with a further reward for each token.
    """
    found = []
    for episode in episodes:
        values = [_by_token(step, "value") for step in episode.steps]
        extra = [
            _by_token(step, token_reward) if token_reward else np.zeros(len(own))
            for step, own in zip(episode.steps, values, strict=True)
            if len(own)
        ]
        # A step with no decision in it passes its reward to the decision before.
        owners = np.cumsum([len(own) > 0 for own in values]) - 1
        values = [own for own in values if len(own)]
        paid = np.bincount(owners[owners >= 0], steps.rewards([episode])[owners >= 0]).astype(np.float64)
        if not values:
            advantages = []
        elif level == "turn":
            values = [own[:1] for own in values]
            paid += [own.sum() for own in extra]
            advantages = list(estimate(paid, np.concatenate(values), gamma, lam)[:, None])
        elif level == "token":
            rewards = np.concatenate([_at_end(own, reward) for own, reward in zip(extra, paid, strict=True)])
            ends = np.cumsum([len(own) for own in values])[:-1]
            advantages = np.split(estimate(rewards, np.concatenate(values), gamma, lam), ends)
        else:
            last = np.array([own[-1] for own in values])
            turns = estimate(paid, last, turn_gamma, lam) + last * (inner_reward == "return")
            advantages = [
                estimate(_at_end(own, turn), value, gamma, lam)
                for own, turn, value in zip(extra, turns, values, strict=True)
            ]
        found.append((advantages, [a + v for a, v in zip(advantages, values, strict=True)]))
    every = np.concatenate([np.zeros(0), *(own for advantages, _ in found for own in advantages)])
    mean, deviation = (every.mean(), every.std(ddof=1) + 1e-8) if whiten and len(every) > 1 else (0.0, 1.0)
    return [
        _credit(episode, [(own - mean) / deviation for own in advantages], targets, level)
        for episode, (advantages, targets) in zip(episodes, found, strict=True)
    ]


def _by_token(step: Step, signal: str) -> Floats:
    if any(call.scored and signal not in call.signals for call in step.calls):
        raise SaltusError(
            f"gae needs a number for each token from the signal {signal}, not one for each step"
        )
    return np.array([call.signals[signal][at] for call in step.calls for at in call.scored])


def _at_end(rewards: Floats, reward: float) -> Floats:
    return np.append(rewards[:-1], rewards[-1] + reward)


def _credit(episode: Episode, advantages: list[Floats], targets: list[Floats], level: Level) -> Credit:
    decided, none = iter(zip(advantages, targets, strict=True)), (np.zeros(0), np.zeros(0))
    own = [next(decided) if any(call.scored for call in step.calls) else none for step in episode.steps]
    return Credit(
        np.array([tokens.mean() if len(tokens) else 0.0 for tokens, _ in own]),
        token_advantages=None if level == "turn" else [tokens for tokens, _ in own],
        value_targets=[wanted for _, wanted in own],
    )
