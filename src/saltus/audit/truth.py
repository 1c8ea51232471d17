"""The true advantage of each step, Q(s, a) - V(s), for the policy that played it.

Every value is a pair: the discounted return, and the number of steps still to come. The second gives the
direction in which episodes grow longer.
"""

import logging
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from saltus.audit.policies import AuditedPolicy, Distribution
from saltus.credit.contract import Floats
from saltus.envs import Transitions
from saltus.errors import SaltusError
from saltus.records import Episode, Task
from saltus.rollout.attempts import Fork, branch
from saltus.rollout.episodes import check_unbroken

log = logging.getLogger("saltus")

BATCH_SIZE = 2048
"""How many continuations are in memory at once."""


@dataclass(frozen=True)
class Truth:
    """The true advantages of one group, with an entry for each step."""

    advantages: Floats
    lengthening: Floats
    """The advantages that a reward of 1 for each step would give."""
    halves: tuple[Floats, Floats] | None = None
    """If sampled, the advantages from each half of the continuations. Their difference shows the error."""


def exact(
    group: Sequence[Episode],
    table: Transitions,
    distributions: Sequence[Distribution],
    max_turns: int,
    discount: float,
) -> Truth:
    """The exact truth, by backward induction. The number of steps left is part of the state."""
    states = {situation.observation.state: i for i, situation in enumerate(table.situations)}
    pairs = [(i, move) for i, situation in enumerate(table.situations) for move in situation.moves]
    rows = []
    for number, (i, move) in enumerate(pairs):
        outcomes = table.situations[i].moves[move]
        if abs(sum(outcome.chance for outcome in outcomes) - 1) > 1e-6 or any(
            outcome.state is not None and outcome.state not in states for outcome in outcomes
        ):
            raise SaltusError(
                f"in transitions(), the chances of {move!r} in {table.situations[i].observation.state!r} "
                "must sum to 1, and lead to listed states or to None"
            )
        rows += [(number, -1 if w.state is None else states[w.state], w.chance, w.reward) for w in outcomes]
    (pair_of_row, next_states), (probabilities, rewards) = (
        np.array(rows)[:, :2].astype(np.intp).T,
        np.array(rows)[:, 2:].T,
    )
    state_of_pair, policy = (
        np.array([i for i, _ in pairs]),
        np.array([distributions[i][move] for i, move in pairs]),
    )

    horizon = min(table.max_steps or max_turns, max_turns)
    advantages = np.empty((2, horizon, len(pairs)))
    for kind, (step_rewards, gamma) in enumerate([(rewards, discount), (np.ones_like(rewards), 1.0)]):
        values = np.zeros(len(states) + 1)  # The last stands for the end, and stays 0.
        for turn in reversed(range(horizon)):
            q_values = np.bincount(pair_of_row, probabilities * (step_rewards + gamma * values[next_states]))
            values = np.bincount(state_of_pair, policy * q_values, len(values)).astype(np.float64)
            advantages[kind, turn] = q_values - values[state_of_pair]

    numbers, per_step = {pair: number for number, pair in enumerate(pairs)}, []
    for episode in group:
        reached = [step.state for step in episode.steps[1:]] + [episode.final_state]
        for turn, (step, next_state) in enumerate(zip(episode.steps, reached, strict=True)):
            pair = (states.get(step.state, -1), step.action)
            outcomes = (
                table.situations[pair[0]].moves[step.action] if pair in numbers and turn < horizon else ()
            )
            ended = turn == len(episode.steps) - 1 and episode.ending == "finished"
            if not any(
                w.state == (None if ended else next_state) and np.isclose(w.reward, step.reward or 0)
                for w in outcomes
            ):
                raise SaltusError(
                    f"in task {episode.task_id!r}, transitions() does not list what {step.action!r} did in "
                    f"state {step.state!r} at step {turn + 1}; mend it, or use --truth sampled"
                )
            per_step.append(advantages[:, turn, numbers[pair]])
    return Truth(*np.array(per_step).T)


def sampled(
    groups: Sequence[Sequence[Episode]],
    tasks: Sequence[Task],
    player: AuditedPolicy,
    continuations: int,
    discount: float,
    is_stochastic: bool,
) -> list[Truth]:
    """A Monte Carlo truth, by rollouts from each step. Only a stochastic environment repeats the step too."""

    def fork_key(episode: Episode, t: int, same_action: bool) -> Hashable:
        if is_stochastic:
            return episode.id, t, same_action
        return episode.group, *((s.action, *(call.reply for call in s.calls)) for s in episode.steps[:t])

    forks = {
        fork_key(episode, t, same): (task, Fork(episode, t, same))
        for task, group in zip(tasks, groups, strict=True)
        for episode in group
        for t in range(len(episode.steps))
        for same in ((False, True) if is_stochastic else (False,))
    }
    results = _rollouts_from(forks, player, continuations, discount)

    def advantages(group: Sequence[Episode], subset: slice) -> Floats:
        per_step = []
        for episode in group:
            values = [results[fork_key(episode, t, False)][subset].mean(0) for t in range(len(episode.steps))]
            for t, (step, next_value) in enumerate(
                zip(episode.steps, [*values[1:], np.zeros(2)], strict=True)
            ):
                if is_stochastic:
                    per_step.append(results[fork_key(episode, t, True)][subset].mean(0) - values[t])
                else:
                    per_step.append(np.array([step.reward, 1]) + (discount, 1) * next_value - values[t])
        return np.array(per_step).T

    def truth(group: Sequence[Episode]) -> Truth:
        whole, even, odd = (advantages(group, slice(*cut)) for cut in [(None,), (0, None, 2), (1, None, 2)])
        return Truth(whole[0], whole[1], (even[0], odd[0]))

    return list(map(truth, groups))


def _rollouts_from(
    forks: dict[Hashable, tuple[Task, Fork]], player: AuditedPolicy, continuations: int, discount: float
) -> dict[Hashable, Floats]:
    plan = [(key, name) for key in forks for name in range(continuations)]
    results = defaultdict(list)
    for first in range(0, len(plan), BATCH_SIZE):
        log.info(f"Continuations for the truth: {first:,} of {len(plan):,}")
        batch = plan[first : first + BATCH_SIZE]
        played = player.play([branch(*forks[key], name) for key, name in batch])
        check_unbroken(played)
        for (key, _), episode in zip(batch, played, strict=True):
            rewards = np.array([step.reward for step in episode.steps[forks[key][1].step :]], np.float64)
            if not np.isfinite(rewards).all():
                raise SaltusError(f"a step of task {episode.task_id!r} has no finite reward; give 0 for none")
            results[key].append((rewards @ discount ** np.arange(len(rewards)), len(rewards)))
    return {key: np.array(values) for key, values in results.items()}
