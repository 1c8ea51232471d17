"""Any Gymnasium environment with discrete actions, put into words by a describer."""

import copy
import json
import logging
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import gymnasium
import numpy as np

from saltus import parts
from saltus.envs.adapters import describers
from saltus.envs.adapters.games import at_least_one, command_in, making, seeded
from saltus.envs.common import key_of
from saltus.envs.contract import Observation, Outcome, Situation, Split, Transition, Transitions, split_of
from saltus.errors import SaltusError
from saltus.records import Task

log = logging.getLogger("saltus")

DISCOUNT = 0.99


class Gymnasium:
    """A Gymnasium game.

    `options` go to `gymnasium.make`, and the tasks are the distinct starts of `seeds` seeds.

    Where the environment has a table `P`, as the toy-text ones do, it gives the expert and `transitions`.
    """

    game: Any
    describer: Any
    observation: Any
    steps: int
    last: int | None
    expert: Callable[[], str]

    def __init__(
        self,
        game: str = "Taxi-v4",
        describer: str | None = None,
        options: dict[str, Any] | None = None,
        max_steps: int = 50,
        seeds: int = 1000,
    ) -> None:
        at_least_one(max_steps=max_steps, seeds=seeds)
        self.kind: Any = parts.load(describer or game.partition("-")[0], describers.BUILT_IN, "describer")
        getattr(self.kind, "register", lambda: None)()
        with making(game, gymnasium.error.Error, ImportError, TypeError):
            self.game = gymnasium.make(game, disable_env_checker=True, **(options or {}))
        if not isinstance(self.game.action_space, gymnasium.spaces.Discrete):
            raise SaltusError(f"{game} has the actions {self.game.action_space}; only Discrete ones work")
        self.version, self.seeds = gymnasium.__version__, seeds
        self.max_steps = min(max_steps, getattr(self.game.spec, "max_episode_steps", None) or max_steps)
        self.settings = json.dumps([game, describer, options, max_steps, seeds], sort_keys=True)
        self._start(0)
        if len(self.describer.actions) != (count := self.game.action_space.n):
            raise SaltusError(
                f"{game} has {count} actions, and its describer names {len(self.describer.actions)}"
            )
        # Optional members, so they are there only where they can work.
        if hasattr(self.game.unwrapped, "P"):
            self.expert = self._best
            if getattr(self.describer, "exact", True):
                self.transitions = self._transitions
        if hasattr(self.describer, "expert"):
            self.expert = self._advised

    def tasks(self, split: Split) -> list[Task]:
        if starts := _starts(self.settings):
            return [Task(key, {"seed": seed}) for key, seed in starts.items() if split_of(key) == split]
        return seeded(split, self.seeds)

    def reset(self, task: Task, seed: int) -> Observation:
        self._start(task.data["seed"])
        rules = getattr(self.describer, "instructions", "")
        self.instructions = f"{rules} Actions: {', '.join(self.describer.actions)}.".strip()
        return self._look(self.observation)

    def step(self, action: str) -> Outcome:
        self.steps += 1
        named = {command_in(name): number for number, name in enumerate(self.describer.actions)}
        number = named.get(command_in(action))
        valid = number in self._legal(self.observation)
        reward, done, truncated = getattr(self.describer, "invalid_reward", 0.0), False, False
        if number is not None:
            self.last = number
            self.observation, reward, done, truncated, _ = self.game.step(
                int(self.game.action_space.start) + number
            )
        won = done and (self.describer.won(reward) if hasattr(self.describer, "won") else reward > 0)
        truncated = not done and (truncated or self.steps >= self.max_steps)
        return Outcome(
            self._look(self.observation), float(reward), bool(done), bool(truncated), bool(won), valid
        )

    def reseed(self, seed: int) -> None:
        self.game.unwrapped.np_random = np.random.default_rng(seed)

    def fork(self) -> "Gymnasium":
        return copy.deepcopy(self)

    def close(self) -> None:
        self.game.close()

    def _start(self, seed: int) -> None:
        self.observation, self.steps = self.game.reset(seed=seed)[0], 0
        self.last = None
        self.describer = self.kind(self.game.unwrapped)

    def _legal(self, observation: Any) -> list[int]:
        if hasattr(self.describer, "legal"):
            return [number for number, allowed in enumerate(self.describer.legal(observation)) if allowed]
        return list(range(len(self.describer.actions)))

    def _key(self, observation: Any) -> str:
        if hasattr(self.describer, "state"):
            return self.describer.state(observation)
        if hasattr(self.game.unwrapped, "P"):
            return str(int(observation))
        return key_of(self.describer.describe(observation))

    def _look(self, observation: Any) -> Observation:
        choices = [self.describer.actions[number] for number in self._legal(observation)]
        return Observation(self.describer.describe(observation), choices, self._key(observation))

    def _advised(self) -> str:
        return self.describer.actions[self.describer.expert(self.last)]

    def _best(self, state: int | None = None) -> str:
        state = int(self.observation) if state is None else state
        return self.describer.actions[
            max(self._legal(state), key=_q_values(self.settings)[state].__getitem__)
        ]

    def _transitions(self) -> Transitions:
        """Build the table of the states that can be reached from here."""
        table, states, situations = self.game.unwrapped.P, [int(self.observation)], []
        for state in states:
            moves = {}
            for number in self._legal(state):
                chances: Any = Counter()  # `P` may list one outcome several times.
                for chance, next_state, reward, done in table[state][number]:
                    chances[None if done else self._key(int(next_state)), float(reward)] += float(chance)
                    if not done and next_state not in states:
                        states.append(int(next_state))
                moves[self.describer.actions[number]] = [
                    Transition(p, *end) for end, p in chances.items() if p
                ]
            situations.append(Situation(self._look(state), moves, self._best(state)))
        return Transitions(situations, self.max_steps)


@cache
def _starts(settings: str) -> dict[str, int]:
    """Map each distinct start state to a seed, or return `{}` if they are too few to split."""
    env, starts = Gymnasium(*json.loads(settings)), dict[str, int]()
    for seed in range(env.seeds):
        env._start(seed)
        starts.setdefault(env._key(env.observation), seed)
    env.close()
    if {"train", "test"} <= set(map(split_of, starts)):
        return starts
    log.warning(
        "The game has only %d distinct starts, so held-out tasks are other seeds of them.", len(starts)
    )
    return {}


@cache
def _q_values(settings: str) -> dict[int, dict[int, float]]:
    """Compute the Q-value of each action in each state, by value iteration."""
    table = Gymnasium(*json.loads(settings)).game.unwrapped.P
    values, q_values, change = dict.fromkeys(table, 0.0), {}, 1.0
    while change > 1e-6:
        change = 0.0
        for state, moves in table.items():
            q_values[state] = {
                number: sum(
                    p * (reward + DISCOUNT * values[after] * (not done)) for p, after, reward, done in ends
                )
                for number, ends in moves.items()
            }
            before, values[state] = values[state], max(q_values[state].values())
            change = max(change, abs(values[state] - before))
    return q_values
