"""The true advantage of each step, Q(s, a) - V(s), for the policy that played it.

Every value is a pair: the discounted return, and the number of steps still to come. The second gives the
direction in which episodes grow longer.
"""

import logging
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from saltus.audit.policies import Chances, Player
from saltus.credit.contract import Floats
from saltus.envs import Transitions
from saltus.errors import SaltusError
from saltus.records import Episode, Task
from saltus.rollout.attempts import Fork, branch
from saltus.rollout.episodes import check_unbroken

log = logging.getLogger("saltus")

BATCH = 2048
"""Continuations that are held at once."""


@dataclass(frozen=True)
class Truth:
    """Of one group, with an entry for each step."""

    advantages: Floats
    lengthening: Floats
    halves: tuple[Floats, Floats] | None = None
    """If sampled: the advantages by each half of the continuations. Their difference shows the error."""


def exact(
    group: Sequence[Episode], table: Transitions, chances: Sequence[Chances], max_turns: int, discount: float
) -> Truth:
    """By backward induction. The steps left are part of the state, since the limit ends the episode."""
    states = {situation.observation.state: at for at, situation in enumerate(table.situations)}
    pairs = [(at, move) for at, situation in enumerate(table.situations) for move in situation.moves]
    rows = []
    for number, (at, move) in enumerate(pairs):
        outcomes = table.situations[at].moves[move]
        if abs(sum(way.chance for way in outcomes) - 1) > 1e-6 or any(
            way.state is not None and way.state not in states for way in outcomes
        ):
            raise SaltusError(
                f"in transitions(), the chances of {move!r} in {table.situations[at].observation.state!r} "
                "must sum to 1, and lead to listed states or to None"
            )
        rows += [(number, -1 if w.state is None else states[w.state], w.chance, w.reward) for w in outcomes]
    (causes, targets), (odds, rewards) = np.array(rows)[:, :2].astype(np.intp).T, np.array(rows)[:, 2:].T
    owners, policy = np.array([at for at, _ in pairs]), np.array([chances[at][move] for at, move in pairs])

    horizon = min(table.max_steps or max_turns, max_turns)
    advantages = np.empty((2, horizon, len(pairs)))
    for kind, (paid, gamma) in enumerate([(rewards, discount), (np.ones_like(rewards), 1.0)]):
        values = np.zeros(len(states) + 1)  # The last stands for the end, and stays 0.
        for turn in reversed(range(horizon)):
            worth = np.bincount(causes, odds * (paid + gamma * values[targets]))
            values = np.bincount(owners, policy * worth, len(values)).astype(np.float64)
            advantages[kind, turn] = worth - values[owners]

    numbers, found = {pair: number for number, pair in enumerate(pairs)}, []
    for episode in group:
        nexts = [step.state for step in episode.steps[1:]] + [episode.final_state]
        for turn, (step, then) in enumerate(zip(episode.steps, nexts, strict=True)):
            pair = (states.get(step.state, -1), step.action)
            ways = table.situations[pair[0]].moves[step.action] if pair in numbers and turn < horizon else ()
            ended = turn == len(episode.steps) - 1 and episode.ending == "finished"
            if not any(
                w.state == (None if ended else then) and np.isclose(w.reward, step.reward or 0) for w in ways
            ):
                raise SaltusError(
                    f"in task {episode.task_id!r}, transitions() does not list what {step.action!r} did in "
                    f"state {step.state!r} at step {turn + 1}; mend it, or use --truth sampled"
                )
            found.append(advantages[:, turn, numbers[pair]])
    return Truth(*np.array(found).T)


def sampled(
    groups: Sequence[Sequence[Episode]],
    tasks: Sequence[Task],
    player: Player,
    continuations: int,
    discount: float,
    has_luck: bool,
) -> list[Truth]:
    """By playing on from each step. Only an environment that `has_luck` needs the step itself repeated."""

    def place(episode: Episode, at: int, same_action: bool) -> Hashable:
        if has_luck:
            return episode.id, at, same_action
        return episode.group, *((s.action, *(call.reply for call in s.calls)) for s in episode.steps[:at])

    forks = {
        place(episode, at, same): (task, Fork(episode, at, same))
        for task, group in zip(tasks, groups, strict=True)
        for episode in group
        for at in range(len(episode.steps))
        for same in ((False, True) if has_luck else (False,))
    }
    results = _play_on(forks, player, continuations, discount)

    def advantages(group: Sequence[Episode], some: slice) -> Floats:
        found = []
        for episode in group:
            values = [results[place(episode, at, False)][some].mean(0) for at in range(len(episode.steps))]
            for at, (step, then) in enumerate(zip(episode.steps, [*values[1:], np.zeros(2)], strict=True)):
                if has_luck:
                    found.append(results[place(episode, at, True)][some].mean(0) - values[at])
                else:
                    found.append(np.array([step.reward, 1]) + (discount, 1) * then - values[at])
        return np.array(found).T

    def truth(group: Sequence[Episode]) -> Truth:
        whole, even, odd = (advantages(group, slice(*cut)) for cut in [(None,), (0, None, 2), (1, None, 2)])
        return Truth(whole[0], whole[1], (even[0], odd[0]))

    return list(map(truth, groups))


def _play_on(
    forks: dict[Hashable, tuple[Task, Fork]], player: Player, continuations: int, discount: float
) -> dict[Hashable, Floats]:
    plan = [(key, name) for key in forks for name in range(continuations)]
    results = defaultdict(list)
    for first in range(0, len(plan), BATCH):
        log.info(f"Continuations for the truth: {first:,} of {len(plan):,}")
        some = plan[first : first + BATCH]
        played = player.play([branch(*forks[key], name) for key, name in some])
        check_unbroken(played)
        for (key, _), episode in zip(some, played, strict=True):
            rewards = np.array([step.reward for step in episode.steps[forks[key][1].step :]], np.float64)
            if not np.isfinite(rewards).all():
                raise SaltusError(
                    f"a step of task {episode.task_id!r} has no finite reward; pay 0 for nothing"
                )
            results[key].append((rewards @ discount ** np.arange(len(rewards)), len(rewards)))
    return {key: np.array(values) for key, values in results.items()}
