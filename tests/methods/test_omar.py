"""OMAR: each side of a game becomes an episode with its own reward."""

from dataclasses import replace
from functools import partial

from support.games import calls_of
from support.sources import (
    source_of,
)
from support.trees import assert_advantages, root, turn

from saltus.envs.tictactoe import TicTacToe


def test_as_it_ships_it_trains_both_sides_on_opposite_rewards():
    game = partial(TicTacToe, "self")
    source = source_of("omar", game, game().tasks("train"), tasks=8, group_size=1)
    sides = {episode.id: episode for episode in source.next_batch(1, {})}
    pairs = [(side, sides[f"{name}/opponent"]) for name, side in sides.items() if "/" not in name]
    assert len(pairs) == 8 and any(player.reward for player, _ in pairs)
    for player, opponent in pairs:
        assert player.reward == -opponent.reward and player.group != opponent.group
        marks = [{step.observation[-2] for step in side.steps} for side in (player, opponent)]
        assert marks in ([{"X"}, {"O"}], [{"O"}, {"X"}])
    assert all(calls_of(side)[0].scored for side in sides.values())  # Only a ninth move is forced.


def test_a_turns_advantage_is_the_reward_for_its_tokens():
    def valued(value):
        step = turn(0.0)
        return replace(step, calls=(replace(step.calls[0], signals={"value": (value,)}),))

    group = [root("a", [valued(0.5)], 1), root("b", [valued(0.0)], 1), root("c", [valued(-0.5)], 0)]
    # Over turns, A = R - V: 0.5, 1 and 0.5. Over tokens, V is taken off again: 0, 1 and 1.
    third = 3**-0.5
    assert_advantages(group, "omar", [[-2 * third], [third], [third]])
