"""The built-in two-player game."""

import pytest

from saltus import Task
from saltus.envs.tictactoe import TicTacToe


def started(mark, opponent="self", seed=0):
    game = TicTacToe(opponent)
    return game, game.reset(Task("t", {"opening": "15", "mark": mark}), seed)


@pytest.mark.parametrize(
    ("mark", "moves", "reward"), [("X", "243", 1), ("O", "243", -1), ("O", "2347", 1), ("X", "2374689", 0)]
)
def test_the_reward_is_the_players_whoever_moves_last(mark, moves, reward):
    game, _ = started(mark)
    *earlier, last = map(game.step, moves)
    assert not any(outcome.terminated or outcome.reward for outcome in earlier)
    assert (last.terminated, last.reward) == (True, reward)


def test_the_other_side_is_named_or_moves_by_itself():
    _, seen = started("O")
    assert (seen.content, seen.actor) == ("X 2 3\n4 O 6\n7 8 9\nYou are X.", "opponent")
    assert seen.choices == list("2346789")
    boards = [started("O", "random", seed)[1] for seed in (0, 0, 1, 2, 3)]
    assert boards[0] == boards[1] and len({seen.state for seen in boards}) > 1
    assert all(seen.actor is None and len(seen.choices) == 6 for seen in boards)


@pytest.mark.parametrize(("mark", "reward"), [("X", -1), ("O", 1)])
@pytest.mark.parametrize("move", ["5", "X", "", "23"])
def test_an_illegal_move_loses(mark, reward, move):
    outcome = started(mark)[0].step(move)
    assert (outcome.reward, outcome.terminated, outcome.valid) == (reward, True, False)


def test_the_expert_wins_or_blocks():
    game, _ = started("X")
    game.step("2")
    assert game.expert() == "3"
    game.step("4")
    assert game.step(game.expert()).reward == 1


def test_no_opening_is_in_two_splits():
    splits = [{t.data["opening"] for t in TicTacToe().tasks(s)} for s in ("train", "validation", "test")]
    assert all(splits) and sum(map(len, splits)) == len(set().union(*splits)) == 72
