"""Tic-tac-toe: a small two-player game that needs no other package."""

import itertools
import random
from functools import cache
from typing import Any, Literal

from saltus.envs.contract import Observation, Outcome, Split, split_of
from saltus.records import Task

EMPTY = "123456789"
"""A board is nine characters. A free cell shows its number, which is also the move that takes it."""
LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))


class TicTacToe:
    """A win gives 1, a loss -1 and a draw 0. An illegal move loses the game.

    `opponent` is `random`, or `self`: then the model moves for both sides. A task is the first two moves and
    the player's mark, and those moves decide the split. Later positions can recur across splits.
    """

    version = "1"
    instant = True
    instructions = "Tic-tac-toe. Three in a line wins. Reply with the number of a free cell."

    def __init__(self, opponent: Literal["random", "self"] = "random") -> None:
        self.opponent = opponent

    def tasks(self, split: Split) -> list[Task]:
        openings = [x + o for x, o in itertools.permutations(EMPTY, 2) if split_of(x + o) == split]
        return [
            Task(f"{opening} {mark}", {"opening": opening, "mark": mark})
            for opening in openings
            for mark in "XO"
        ]

    def reset(self, task: Task, seed: int) -> Observation:
        self.reseed(seed)
        self.board, self.mark = EMPTY, task.data["mark"]
        for move in task.data["opening"]:
            self.board = _after(self.board, move)
        self._let_opponent_move()
        return self._observe()

    def reseed(self, seed: int) -> None:
        self.rng = random.Random(seed)

    def details(self) -> dict[str, Any]:
        return {"mark": self.mark}

    def step(self, action: str) -> Outcome:
        move = action.strip(" \n.[]")
        if move not in _free_cells(self.board):
            reward = -1.0 if _mover(self.board) == self.mark else 1.0
            return Outcome(Observation("That move is illegal.", state="illegal"), reward, True, valid=False)
        self.board = _after(self.board, move)
        self._let_opponent_move()
        if not _is_over(self.board):
            return Outcome(self._observe())
        winner = _winner(self.board)
        text = f"{_drawing(self.board)}\n{winner or 'Nobody'} wins."
        reward = 0.0 if not winner else 1.0 if winner == self.mark else -1.0
        return Outcome(Observation(text, state=self.board), reward, terminated=True)

    def expert(self) -> str:
        """Return a minimax move for the side that is to move."""
        return min(_free_cells(self.board), key=lambda move: _value(_after(self.board, move)))

    def _let_opponent_move(self) -> None:
        if self.opponent == "random" and _mover(self.board) != self.mark and not _is_over(self.board):
            self.board = _after(self.board, self.rng.choice(_free_cells(self.board)))

    def _observe(self) -> Observation:
        mover = _mover(self.board)
        text, actor = f"{_drawing(self.board)}\nYou are {mover}.", None if mover == self.mark else "opponent"
        return Observation(text, _free_cells(self.board), self.board, actor=actor)


def _free_cells(board: str) -> list[str]:
    return [cell for cell in board if cell.isdigit()]


def _mover(board: str) -> str:
    return "X" if board.count("X") == board.count("O") else "O"


def _after(board: str, move: str) -> str:
    return board.replace(move, _mover(board))


def _winner(board: str) -> str | None:
    return next((board[a] for a, b, c in LINES if board[a] == board[b] == board[c]), None)


def _is_over(board: str) -> bool:
    return bool(_winner(board)) or not _free_cells(board)


def _drawing(board: str) -> str:
    return "\n".join(" ".join(board[start : start + 3]) for start in (0, 3, 6))


@cache
def _value(board: str) -> int:
    """Return the result of perfect play for the side that is to move: 1, 0 or -1."""
    if _is_over(board):
        return -1 if _winner(board) else 0
    return max(-_value(_after(board, move)) for move in _free_cells(board))
