"""Sokoban, on puzzles that are made by playing backwards from the solution."""

import random
from collections import deque
from functools import lru_cache
from typing import Annotated

from pydantic import Field

from saltus.envs.contract import Observation, Outcome, Split, split_of
from saltus.envs.generated import MOVES, bare, drawn_tasks
from saltus.records import Task

Square = tuple[int, int]
Squares = frozenset[Square]
Position = tuple[Square, Squares]
"""A position is the player's square and the boxes' squares."""

TASKS_DRAWN = 6000


class Sokoban:
    """Push every box onto a goal, for a reward of 1. Each puzzle can be solved within `max_steps`."""

    version = "1"
    instant = True
    instructions = (
        "You are P. Push each box X onto a goal O. # is a wall, * a box on a goal, + you on a goal. "
        "Answer left, down, right or up."
    )

    def __init__(
        self,
        size: Annotated[int, Field(ge=3, le=6)] = 4,
        boxes: Annotated[int, Field(ge=1, le=3)] = 1,
        max_steps: Annotated[int, Field(ge=1, le=100)] = 15,
    ) -> None:
        self.size, self.boxes, self.max_steps = size, boxes, max_steps

    def tasks(self, split: Split) -> list[Task]:
        # By the empty room, so that no position of a held-out puzzle can be met in training.
        empty = str.maketrans("PX+*", "__OO")
        puzzles = drawn_tasks(TASKS_DRAWN, _puzzle, self.size, self.boxes, self.max_steps)
        return [task for task in puzzles if split_of(task.id.translate(empty)) == split]

    def reset(self, task: Task, seed: int) -> Observation:
        rows = task.data["map"].split("/")

        def squares(signs: str) -> Squares:
            return frozenset((y, x) for y, row in enumerate(rows) for x, s in enumerate(row) if s in signs)

        self.size, self.floor, self.goals = len(rows), squares("_OPX+*"), squares("O+*")
        self.position: Position = min(squares("P+")), squares("X*")
        self.steps = 0
        return self._look()

    def step(self, action: str) -> Outcome:
        self.steps += 1
        move, legal = bare(action), self._moves()
        self.position = legal.get(move, self.position)
        won = self.position[1] == self.goals
        out_of_steps = not won and self.steps >= self.max_steps
        return Outcome(self._look(), float(won), won, out_of_steps, success=won, valid=move in legal)

    def expert(self) -> str:
        """Return the first move of a shortest solution, or any legal move once there is none."""
        distances, legal = _distances(self.floor, self.goals), self._moves()
        return min(legal, key=lambda move: distances.get(legal[move], len(distances)))

    def _moves(self) -> dict[str, Position]:
        (y, x), boxes = self.position
        free, legal = self.floor - boxes, {}
        for move, (dy, dx) in MOVES.items():
            ahead, beyond = (y + dy, x + dx), (y + 2 * dy, x + 2 * dx)
            if ahead in free:
                legal[move] = ahead, boxes
            elif ahead in boxes and beyond in free:
                legal[move] = ahead, boxes - {ahead} | {beyond}
        return legal

    def _look(self) -> Observation:
        rows = _render(self.size, self.floor, self.goals, self.position)
        return Observation("\n".join(map(" ".join, rows.split("/"))), tuple(self._moves()), state=rows)


def _render(size: int, floor: Squares, goals: Squares, position: Position) -> str:
    player, boxes = position

    def sign(square: Square) -> str:
        plain, on_goal = "P+" if square == player else "X*" if square in boxes else "_O"
        return "#" if square not in floor else on_goal if square in goals else plain

    return "/".join("".join(sign((y, x)) for x in range(size)) for y in range(size))


def _predecessors(floor: Squares, position: Position) -> list[Position]:
    """List the positions from which one move leads here."""
    (y, x), boxes = position
    positions = []
    for dy, dx in MOVES.values():
        behind, ahead = (y - dy, x - dx), (y + dy, x + dx)
        if behind in floor and behind not in boxes:
            positions.append((behind, boxes))
            if ahead in boxes:
                positions.append((behind, boxes - {ahead} | {(y, x)}))
    return positions


@lru_cache(maxsize=64)
def _distances(floor: Squares, goals: Squares) -> dict[Position, int]:
    """Find, by breadth-first search, the moves still needed from every solvable position."""
    distances = {(player, goals): 0 for player in floor - goals}
    queue = deque(distances)
    while queue:
        position = queue.popleft()
        for before in _predecessors(floor, position):
            if before not in distances:
                distances[before] = distances[position] + 1
                queue.append(before)
    return distances


def _puzzle(rng: random.Random, size: int, boxes: int, steps: int) -> Task | None:
    everywhere = [(y, x) for y in range(size) for x in range(size)]
    player, *others = rng.sample(everywhere, len(everywhere) - rng.randrange(size))
    floor, goals = frozenset([player, *others]), frozenset(others[:boxes])
    walk = [(player, goals)]
    while len(walk) <= steps and (options := [p for p in _predecessors(floor, walk[-1]) if p not in walk]):
        pulls = [option for option in options if option[1] != walk[-1][1]]
        walk.append(rng.choice(pulls or options))
    rows = _render(size, floor, goals, walk[-1])
    return None if walk[-1][1] & goals else Task(rows, {"map": rows})
