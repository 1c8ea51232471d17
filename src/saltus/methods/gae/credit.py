"""Generalised advantage estimation (GAE) over tokens, over turns, or over both."""

from typing import Literal

import numpy as np

from saltus.credit import steps
from saltus.credit.contract import Context, Credit, Floats, Fraction, method
from saltus.errors import SaltusError
from saltus.records import Episode, Step

Level = Literal["token", "turn", "both"]


def estimate(rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """Compute the advantages along one sequence. The value after its end is 0."""
    td_errors = rewards + gamma * np.append(values[1:], 0) - values
    return steps.discount(td_errors, np.array([len(values)]), gamma * lam)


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

    A_t = sum_k (gamma lam)^k (r_(t+k) + gamma V_(t+k+1) - V_(t+k))

    With the level "both", GAE first runs over turns with `turn_gamma`. Each turn's return or advantage, as
    `inner_reward` says, is then the last reward of GAE over its tokens. `whiten` standardises the advantages
    over the batch. `token_reward` names a signal with a further reward for each token.
    """
    estimates = []
    for episode in episodes:
        turns = [step for step in episode.steps if _token_count(step)]
        values = [_token_signal(step, "value") for step in turns]
        bonuses = [
            _token_signal(step, token_reward) if token_reward else np.zeros(_token_count(step))
            for step in turns
        ]
        rewards = _turn_rewards(episode)
        if not turns:
            advantages = []
        elif level == "turn":
            values = [turn[:1] for turn in values]
            rewards += [turn.sum() for turn in bonuses]
            advantages = list(estimate(rewards, np.concatenate(values), gamma, lam)[:, None])
        elif level == "token":
            token_rewards = np.concatenate(list(map(_add_to_last, bonuses, rewards)))
            ends = np.cumsum([len(turn) for turn in values])[:-1]
            advantages = np.split(estimate(token_rewards, np.concatenate(values), gamma, lam), ends)
        else:
            last_values = np.array([turn[-1] for turn in values])
            outer = estimate(rewards, last_values, turn_gamma, lam) + last_values * (inner_reward == "return")
            advantages = [
                estimate(_add_to_last(bonus, reward), turn, gamma, lam)
                for bonus, reward, turn in zip(bonuses, outer, values, strict=True)
            ]
        estimates.append((advantages, [a + v for a, v in zip(advantages, values, strict=True)]))
    flat = np.concatenate([np.zeros(0), *(turn for advantages, _ in estimates for turn in advantages)])
    mean, std = (flat.mean(), flat.std(ddof=1) + 1e-8) if whiten and len(flat) > 1 else (0.0, 1.0)
    return [
        _credit(episode, [(turn - mean) / std for turn in advantages], targets, level)
        for episode, (advantages, targets) in zip(episodes, estimates, strict=True)
    ]


def _token_count(step: Step) -> int:
    return sum(len(call.scored) for call in step.calls)


def _turn_rewards(episode: Episode) -> Floats:
    """A step with no scored token passes its reward to the last step before it that has one."""
    turn = np.cumsum([_token_count(step) > 0 for step in episode.steps]) - 1
    return np.bincount(turn[turn >= 0], steps.rewards([episode])[turn >= 0]).astype(np.float64)


def _token_signal(step: Step, signal: str) -> Floats:
    if any(call.scored and signal not in call.signals for call in step.calls):
        raise SaltusError(
            f"gae needs a number for each token from the signal {signal}, not one for each step"
        )
    return np.array([call.signals[signal][t] for call in step.calls for t in call.scored])


def _add_to_last(rewards: Floats, reward: float) -> Floats:
    return np.append(rewards[:-1], rewards[-1] + reward)


def _credit(episode: Episode, advantages: list[Floats], targets: list[Floats], level: Level) -> Credit:
    turns, empty = iter(zip(advantages, targets, strict=True)), (np.zeros(0), np.zeros(0))
    by_step = [next(turns) if _token_count(step) else empty for step in episode.steps]
    return Credit(
        np.array([tokens.mean() if len(tokens) else 0.0 for tokens, _ in by_step]),
        token_advantages=None if level == "turn" else [tokens for tokens, _ in by_step],
        value_targets=[step_targets for _, step_targets in by_step],
    )
