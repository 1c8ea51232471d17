"""Methods for groups whose episodes branch from one another. On a plain group, the tree has one fork."""

from collections import defaultdict
from statistics import fmean, pstdev
from typing import Any, Literal

import numpy as np

from saltus.credit import steps, tree
from saltus.credit.calling import by_group
from saltus.credit.contract import Context, Credit, Floats, Fraction, Ints, Positive, Weight, method
from saltus.credit.episode_level import episode_term, grpo
from saltus.credit.pooling import GUARD, highest, mean, normalise
from saltus.errors import SaltusError
from saltus.parts import Part
from saltus.records import Episode, Place

SPLIT, RETRY = "suffix_from", "retry"
"""Keys of `Episode.metadata`: the step where its suffix begins, and how many rounds failed before it."""


def _standard(group: list[Episode], sets: Ints | None = None, population: bool = False) -> Floats:
    """Z(R), within each set of episodes."""
    rewards, magnitudes = steps.totals(group)
    sets = None if sets is None else np.unique(sets, return_inverse=True)[1]
    return normalise(rewards, sets, magnitudes, population=population)


def _branches(group: list[Episode], parent: Episode) -> list[tuple[Place, int]]:
    """Where the parent was forked, and which members came of it."""
    return [(e.fork.place, at) for at, e in enumerate(group) if e.fork and e.fork.episode == parent.id]


def _by_place(episode: Episode, stretches: dict[Place, float], last: float) -> Credit:
    """Each token gets the value of the first place after it, or else `last`."""
    ordered = sorted(stretches.items())

    def value(place: Place) -> float:
        return next((own for end, own in ordered if place < end), last)

    tokens = [
        np.array([value((t, c, at)) for c, call in enumerate(step.calls) for at in call.scored])
        for t, step in enumerate(episode.steps)
    ]
    means = [own.mean() if len(own) else value((t, 0, 0)) for t, own in enumerate(tokens)]
    return Credit(np.array(means), token_advantages=tokens if stretches else None)


@method(source="code", reference="AT2PO: zzfoutofspace/ATPO")
def at2po(group: list[Episode]) -> list[Credit]:
    """The value of the step's node, backed up from the leaves with more weight on unsure turns.

    A_t = V(n); V(leaf) = Z(R); V(n) = the sum over its children c of softmax(H)_c * V(c)
    H = the mean of -log p over a turn's sampled tokens
    """
    ids, turns, base = tree.nodes(group), steps.turns(group), _standard(group, population=True)
    before, count = tree.parents(group, ids), ids.max() + 1
    unsure, values = np.zeros(count), np.zeros(count + 1)
    unsure[ids] = highest(np.array([step.surprise for e in group for step in e.steps]), ids)
    shares = np.exp(unsure - highest(unsure, before))
    shares /= np.bincount(before, shares)[before]
    values[ids[steps.left(group) == 1]] = base
    for turn in range(turns.max(), 0, -1):
        level = np.unique(ids[turns == turn])
        np.add.at(values, before[level], shares[level] * values[level])
    return steps.split(group, values[ids], base=base.repeat(steps.lengths(group)))


@method(source="description", reference="MURPHY", signal_settings=["score"])
def murphy(
    group: list[Episode], backup: Literal["max", "mean"] = "max", gamma: Fraction = 0.9, score: str = ""
) -> list[Credit]:
    """What an attempt or any later one from it earned, against its siblings.

    A_t = Z(Q; the node's siblings); Q = max(r, the best child's Q), or with backup = "mean",
    Q = (r + gamma * the children's mean Q) / (turns that the tree has left); r is the reward, or a signal
    """
    ids, turns = tree.nodes(group), steps.turns(group)
    before, worth = tree.parents(group, ids), np.zeros(ids.max() + 1)
    worth[ids] = steps.signal(group, score) if score else steps.rewards(group)
    for turn in range(depth := turns.max(), 0, -1):
        level = np.unique(ids[turns == turn])
        above = before[level]
        if backup == "max":
            np.maximum.at(worth, above, worth[level].copy())
        else:
            worth[above] = (worth[above] + gamma * mean(worth[level], above)) / (depth - turn + 2)
    siblings = np.unique(before, return_inverse=True)[1]
    scores = normalise(worth, siblings)
    return steps.split(group, scores[ids], base=episode_term(group))


@method(source="code", reference="BranPO: YubaoZhao/BranPO")
def branpo(group: list[Episode]) -> list[Credit]:
    """A prefix is judged by the mean of its suffixes, and a suffix by its own reward.

    A = Z(mean R of its suffixes; the prefixes) before the split, and Z(R; the suffixes) from there on
    The worse of two suffixes, which is the failure or else the longer, never gets more than 0.
    """
    (rewards, magnitudes), lengths, won = steps.totals(group), steps.lengths(group), steps.won(group)
    families = np.arange(len(group))
    splits = np.array([_whole_number(e, SPLIT, max(0, len(e.steps) - 2)) for e in group])
    suffixes = _standard(group)
    for at, episode in enumerate(group):
        for (turn, _, _), other in _branches(group, episode):
            families[other], splits[[at, other]] = at, turn
            worse = min(at, other, key=lambda own: (won[own], -lengths[own]))
            suffixes[worse] = min(suffixes[worse], 0)
    heads = np.flatnonzero((families == np.arange(len(group))) & (splits > 0))
    prefixes = np.zeros(len(group))
    if len(heads):
        means = mean(rewards, families)[heads]
        prefixes[heads] = normalise(means, None, magnitudes[heads])
    in_prefix = steps.turns(group) < splits.repeat(lengths)
    found = np.where(in_prefix, prefixes[families].repeat(lengths), suffixes.repeat(lengths))
    return steps.split(group, found, base=episode_term(group))


@method(source="code", reference="APPO: AMAP-ML/APPO")
def appo(group: list[Episode]) -> list[Credit]:
    """GRPO, plus how the branches that kept a token fared. Branches themselves get nothing.

    A = Z(R; the first episodes) + the mean of Z(R; the branches) over those forked after the token
    """
    scores = _standard(group, np.array([bool(e.fork) for e in group], np.intp), population=True)

    def credit(episode: Episode, own: float) -> Credit:
        forks = _branches(group, episode)
        later = {end: own + fmean(scores[at] for place, at in forks if place >= end) for end, _ in forks}
        return _by_place(episode, later, own)

    return [
        _by_place(episode, {}, 0.0) if episode.fork else credit(episode, own)
        for episode, own in zip(group, scores.tolist(), strict=True)
    ]


def _keeps_signs(eta: float, phi: float, **others: Any) -> None:
    if eta >= phi:
        raise SaltusError("cbpo needs eta below phi, or an advantage could change its sign")


@method(source="paper", reference="arXiv:2608.24300", check=_keeps_signs)
def cbpo(episodes: list[Episode], context: Context, eta: Weight = 0.2, phi: Positive = 2.0) -> list[Credit]:
    """GRPO, strengthened after the forks whose outcomes differ most.

    A = Z(R) + eta * sign * clip(Z(the deviation of R at its fork; the batch's forks), +-|Z(R)| / phi)
    Before a fork, a parent gets the mean Z(R) there; between two, the average of both rules.
    """
    base = by_group(episodes, lambda members: grpo([episodes[at] for at in members]).tolist())
    parents = {(episode.group_key, episode.id): at for at, episode in enumerate(episodes)}
    forks: dict[tuple[int, Place], list[int]] = defaultdict(list)
    for at, episode in enumerate(episodes):
        if episode.fork and (parent := parents.get((episode.group_key, episode.fork.episode))) is not None:
            forks[parent, episode.fork.place].append(at)
    rewards = steps.totals(episodes)[0].tolist()
    spreads = {key: pstdev(rewards[at] for at in (key[0], *members)) for key, members in forks.items()}
    middle, scale = (fmean(spreads.values()), pstdev(spreads.values())) if forks else (0.0, 0.0)
    last, stretches = list(base), defaultdict[int, dict[Place, float]](dict)
    for (parent, place), members in sorted(forks.items()):
        contrast = (spreads[parent, place] - middle) / scale if scale >= GUARD else 0.0
        shared = fmean(base[at] for at in (parent, *members))
        stretches[parent][place] = (last[parent] + shared) / 2 if stretches[parent] else shared
        for at in (parent, *members):
            most = abs(base[at]) / phi
            last[at] = base[at] + eta * np.sign(base[at]) * np.clip(contrast, -most, most)
    return [_by_place(episode, stretches[at], last[at]) for at, episode in enumerate(episodes)]


@method(source="description", reference="multi-turn feedback-guided RL")
def feedback_retry(group: list[Episode], across: Weight = 1.0) -> Floats:
    """GRPO within each round of tries, plus how that round did against the task's other rounds.

    A = Z(R; its round) + across * (the mean R of its round - the mean R of all)
    """
    rounds = np.unique([_whole_number(episode, RETRY, 0) for episode in group], return_inverse=True)[1]
    rewards, magnitudes = steps.totals(group)
    gains = normalise(mean(rewards, rounds), None, magnitudes, divide_by_std=False)
    return _standard(group, rounds) + across * gains


def _whole_number(episode: Episode, key: str, default: int) -> int:
    return value if type(value := episode.metadata.get(key)) is int else default


BY_TREES: tuple[Part, ...] = (at2po, branpo, appo, cbpo, murphy, feedback_retry)
