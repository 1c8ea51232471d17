"""Methods that match no states: they go by returns, turn numbers and lengths."""

from dataclasses import replace

import numpy as np
from pydantic import PositiveInt

from saltus import parts
from saltus.credit import steps
from saltus.credit.by_states import gigpo
from saltus.credit.calling import by_group, call, inputs_of
from saltus.credit.contract import Context, Credit, Floats, Fraction, Weight, method
from saltus.credit.episode_level import EPISODE_LEVEL, episode_term
from saltus.credit.pooling import normalise
from saltus.errors import MissingInput, SaltusError
from saltus.records import Episode


@method(source="description", reference="arXiv:2507.11948")
def kevin(group: list[Episode], gamma: Fraction = 0.4) -> list[Credit]:
    """The step's return, against those of all steps of the group.

    A_t = Z(G_t; all steps)
    """
    returns, magnitudes = steps.returns(group, gamma)
    return steps.split(group, normalise(returns, None, magnitudes), base=episode_term(group))


@method(source="description", reference="arXiv:2607.09773")
def stepo(group: list[Episode]) -> list[Credit]:
    """GRPO's advantage, shared out over the episode's steps.

    A_t = Z(R) / T
    """
    base, lengths = episode_term(group), steps.lengths(group)
    return steps.split(group, base / lengths.repeat(lengths), base=base)


@method(source="description", reference="arXiv:2603.06194")
def mapo(group: list[Episode], alpha: Fraction = 0.5, gamma: Fraction = 1.0) -> list[Credit]:
    """The return against others at the same turn, mixed with the immediate reward against all.

    A_t = alpha * Z(G_t; the steps at turn t) + (1 - alpha) * Z(r_t; all steps), with population deviations
    """
    (returns, magnitudes), turns = steps.returns(group, gamma), steps.turns(group)
    later = normalise(returns, turns, magnitudes, population=True)
    now = normalise(steps.rewards(group), population=True)
    return steps.split(group, alpha * later + (1 - alpha) * now, base=episode_term(group), matches=turns)


@method(source="description", reference="arXiv:2608.17289")
def planpo(
    episodes: list[Episode],
    context: Context,
    first_weight: Weight = 0.1,
    last_weight: Weight = 0.05,
    divide_by_std: bool = True,
) -> list[Credit]:
    """Prefers the successes that took fewer turns, and at each turn the one with fewer tokens.

    A_t = Z(u R / T) + w * Z(u R / L_t; the steps at turn t), where u is 1 for a success and L_t counts tokens
    w falls linearly from first_weight to last_weight over training
    """
    if any(episode.success is None for episode in episodes):
        raise MissingInput("planpo needs `success` on every episode")
    weight = first_weight + context.progress * (last_weight - first_weight)

    def credit(members: list[int]) -> list[Credit]:
        group = [episodes[at] for at in members]
        tokens, lengths, turns = steps.tokens(group, "planpo"), steps.lengths(group), steps.turns(group)
        earned, magnitudes = np.array(steps.totals(group)) * [episode.success for episode in group]
        by_turns = normalise(earned / lengths, None, magnitudes / lengths, divide_by_std=divide_by_std)
        earned, magnitudes = earned.repeat(lengths) / tokens, magnitudes.repeat(lengths) / tokens
        by_tokens = normalise(earned, turns, magnitudes, divide_by_std=divide_by_std)
        base = episode_term(group, "episodes", divide_by_std)
        return steps.split(group, by_turns.repeat(lengths) + weight * by_tokens, base=base, matches=turns)

    return by_group(episodes, credit)


@method(source="description", reference="arXiv:2505.11821")
def mt_grpo(group: list[Episode], turn_weight: Weight = 1.0) -> list[Credit]:
    """The outcome's advantage, and for the first turn also that of the rewards on the way.

    A_1 = Z(R_outcome) + turn_weight * Z(R_before), and A_t = Z(R_outcome) after it; a lone turn gets Z(R)
    R_outcome is the last step's reward, and R_before the sum of the others
    """
    lengths, (rewards, magnitudes) = steps.lengths(group), steps.totals(group)
    outcomes = steps.rewards(group)[lengths.cumsum() - 1]
    whole, outcome, before = (
        normalise(values, None, magnitudes, guard=1e-4).repeat(lengths)
        for values in (rewards, outcomes, rewards - outcomes)
    )
    advantages = np.where(
        lengths.repeat(lengths) == 1, whole, outcome + turn_weight * before * (steps.turns(group) == 0)
    )
    return steps.split(group, advantages, base=whole)


def _load_base(base: str | parts.Part, threshold: float) -> parts.Part:
    built_in: dict[str, parts.Part] = {**EPISODE_LEVEL, "gigpo": gigpo, "kevin": kevin, "mapo": mapo}
    return parts.load(base, built_in, "base") if isinstance(base, str) else base


@method(source="description", reference="arXiv:2508.10548", check=_load_base)
def g_ra(
    episodes: list[Episode], context: Context, threshold: float, base: str | parts.Part = "grpo"
) -> list[Credit]:
    """Another method, on rewards in which those on the way count only if the outcome is good enough.

    r'_t = r_t if t is the last step or the last step's reward is at least `threshold`, and otherwise 0
    """

    def gated(episode: Episode) -> Episode:
        *before, last = episode.steps
        if (last.reward or 0) >= threshold:
            return episode
        return replace(episode, steps=(*(replace(step, reward=0.0) for step in before), last))

    function = _load_base(base, threshold)
    settings = parts.settings(function, {}, inputs=inputs_of(function))
    return call(function, list(map(gated, episodes)), context, settings)


def _check_buffer(longest: int, buffer: int, **others: object) -> None:
    if buffer > longest:
        raise SaltusError("dapo's buffer is the last part of its longest length, and cannot be more than it")


@method(source="code", reference="arXiv:2503.14476, as in verl", check=_check_buffer)
def dapo(
    group: list[Episode], longest: PositiveInt = 20480, buffer: PositiveInt = 4096, cost: Weight = 1.0
) -> list[Credit]:
    """GRPO, with a cost for an episode whose replies come near the longest length allowed.

    A = Z(R - cost * min(1, max(0, n - (longest - buffer)) / buffer)), for n tokens of replies
    """
    written = np.array([sum(len(call.reply) for step in own.steps for call in step.calls) for own in group])
    rewards, magnitudes = steps.totals(group)
    shaped = rewards - cost * np.clip((written - longest + buffer) / buffer, 0, 1)
    scores = normalise(shaped, None, magnitudes)
    return steps.split(group, scores.repeat(steps.lengths(group)), base=episode_term(group))


@method(source="description", reference="arXiv:2512.17102")
def sage(
    episodes: list[Episode], context: Context, bonus: Weight = 1.0, no_code: float = -1.0
) -> list[Credit]:
    """The reward, with a bonus for a skill that was passed on, against others at that place in a chain.

    R = r + bonus * [won by running an inherited skill, or won and made a skill that a later winner ran]
    A = R - mean R, with R = no_code for an episode that ended on a reply with no code
    """
    won = {episode.id for episode in episodes if episode.success}
    earners: set[str | None] = set()
    for episode in episodes:
        makers = episode.metadata.get("skills", {}).get("used", {}).values()
        if episode.success and makers:
            earners |= {episode.id, *won.intersection(makers)}
    outcomes, magnitudes = steps.totals(episodes)
    rewards = outcomes + bonus * np.array(
        [episode.id is not None and episode.id in earners for episode in episodes]
    )
    rewards[[bool(episode.steps[-1].signals.get("no_code")) for episode in episodes]] = no_code

    def credit(members: list[int]) -> list[Credit]:
        group = [episodes[at] for at in members]

        def centred(values: Floats) -> Floats:
            means_off = normalise(values[members], None, magnitudes[members], divide_by_std=False)
            return means_off.repeat(steps.lengths(group))

        return steps.split(group, centred(rewards), base=centred(outcomes))

    return by_group(episodes, credit)
