"""Gymnasium's FrozenLake on random maps, described in words."""

import copy
from functools import cache, lru_cache
from typing import Annotated, Self

import numpy as np
from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv, generate_random_map
from pydantic import Field

from saltus.envs.contract import Observation, Outcome, Situation, Split, Transition, Transitions
from saltus.envs.generated import MOVES, bare, in_split
from saltus.records import Task

GROUND = {"Goal": "G", "Ice": "SF", "Holes": "H"}
MAPS_DRAWN = 6000


class Lake:
    """Cross a frozen lake to the goal, seeing only the four neighbouring squares.

    The reward is 1 at the goal, and a hole ends the episode. `p` is the chance that a square is ice.
    """

    version = "1"
    instant = True
    instructions = "Cross the frozen lake to the goal. Answer with one move."

    def __init__(
        self,
        size: Annotated[int, Field(ge=3, le=8)] = 4,
        p: Annotated[float, Field(ge=0.5, le=0.95)] = 0.7,
        max_steps: Annotated[int, Field(ge=1)] = 12,
        slippery: bool = False,
    ) -> None:
        self.size, self.p, self.max_steps, self.slippery = size, p, max_steps, slippery

    def tasks(self, split: Split) -> list[Task]:
        return in_split((Task(rows, {"map": rows}) for rows in _maps(self.size, self.p)), split)

    def reset(self, task: Task, seed: int) -> Observation:
        self.rows: list[str] = task.data["map"].split("/")
        self.game = copy.copy(_game(task.data["map"], self.slippery))
        self.square, _ = self.game.reset(seed=seed)
        self.steps = 0
        return self._look(self.square)

    def step(self, action: str) -> Outcome:
        self.steps += 1
        move = bare(action)
        reward, done = 0.0, False
        if move in MOVES:
            self.square, reward, done, _, _ = self.game.step(list(MOVES).index(move))
        out_of_steps = not done and self.steps >= self.max_steps
        observation = self._look(self.square)
        return Outcome(
            observation, float(reward), done, out_of_steps, success=bool(reward > 0), valid=move in MOVES
        )

    def expert(self) -> str:
        return _best_moves("/".join(self.rows), self.slippery)[self.square]

    def transitions(self) -> Transitions:
        best = _best_moves("/".join(self.rows), self.slippery)
        situations = [
            Situation(
                self._look(square),
                {
                    move: [
                        Transition(probability, None if done else self._key(next_square), float(reward))
                        for probability, next_square, reward, done in self.game.P[square][number]
                    ]
                    for number, move in enumerate(MOVES)
                },
                best[square],
            )
            for square, ground in enumerate("".join(self.rows))
            if ground in GROUND["Ice"]
        ]
        return Transitions(situations, self.max_steps)

    def fork(self) -> Self:
        clone = copy.copy(self)
        clone.game = copy.copy(self.game)  # Its table of transitions never changes.
        if self.slippery:
            clone.game.np_random = copy.deepcopy(self.game.np_random)
        return clone

    def reseed(self, seed: int) -> None:
        if self.slippery:
            self.game.np_random = np.random.default_rng(seed)

    def _key(self, square: int) -> str:
        return "{},{}".format(*divmod(int(square), len(self.rows)))

    def _look(self, square: int) -> Observation:
        size, state = len(self.rows), self._key(square)
        row, column = divmod(int(square), size)
        if ending := {"G": "You reached the goal.", "H": "You fell into a hole."}.get(self.rows[row][column]):
            return Observation(ending, state=state)
        around = {
            move: self.rows[row + down][column + across]
            for move, (down, across) in MOVES.items()
            if 0 <= row + down < size and 0 <= column + across < size
        }
        # A small model learns lists of directions far sooner than one entry for each direction.
        lists = {name: [move for move in around if around[move] in kinds] for name, kinds in GROUND.items()}
        text = " ".join(f"{name}: {', '.join(moves)}." for name, moves in lists.items() if moves)
        return Observation(text, choices=tuple(MOVES), state=state)


@lru_cache(maxsize=256)
def _game(rows: str, slippery: bool) -> FrozenLakeEnv:
    """Build a map's game, for callers to copy: building its transition table costs more than playing it."""
    return FrozenLakeEnv(desc=rows.split("/"), is_slippery=slippery)


@lru_cache(maxsize=256)
def _best_moves(rows: str, slippery: bool) -> list[str]:
    """Find each square's best move by value iteration, using the whole map, which the player cannot see."""
    # By square, move, outcome and field. Gymnasium lists one outcome where the game is over.
    table = [
        [outcomes + [(0, 0, 0, True)] * (3 - len(outcomes)) for outcomes in moves.values()]
        for moves in _game(rows, slippery).P.values()
    ]
    probabilities, squares, rewards, _ = np.moveaxis(np.array(table), -1, 0)
    q_values = np.zeros(probabilities.shape[:2])
    for _ in range(len(q_values) * 2):
        q_values = (probabilities * (rewards + 0.95 * q_values.max(1)[squares.astype(int)])).sum(-1)
    return [list(MOVES)[number] for number in q_values.argmax(1)]


@cache
def _maps(size: int, p: float) -> tuple[str, ...]:
    """Sample distinct maps. Gymnasium gives only maps that can be crossed."""
    return tuple(dict.fromkeys("/".join(generate_random_map(size, p, seed)) for seed in range(MAPS_DRAWN)))
