import random

import pytest
from support.third_party import assert_sound, play_out

from saltus import Task
from saltus.envs.adapters.textarena import TextArena
from saltus.errors import SaltusError

pytestmark = pytest.mark.slow

OPPONENTS = """
def first_free(transcript, choices):
    assert "You are Player 1" in transcript and "Player 0: [" in transcript
    return choices[0]

def mute(transcript, choices):
    return "..."
"""


def deal(seed):
    return Task(str(seed), {"seed": seed})


def play(env, moves, seed=0):
    moves = iter(moves)
    return play_out(env, deal(seed), lambda env, seen: next(moves))


@pytest.mark.parametrize(("seat", "reward", "result"), [(0, 1, "win"), (1, -1, "loss")])
def test_against_itself_the_model_plays_both_seats_and_is_paid_for_one(seat, reward, result):
    env = TextArena(opponent="self")
    opening, actors = env.reset(deal(seat), 0), [None, "opponent"][:: 1 - 2 * seat]
    assert "You are Player 0" in opening.content and opening.actor == actors[0] and env.instructions is None
    *before, last = play(env, "03142", seed=seat)
    assert [outcome.observation.actor for outcome in before] == actors[::-1] * 2
    assert "You are Player 1" in before[0].observation.content
    later = before[2].observation
    assert "You are Player" not in later.content and later.content.count("Current Board") == 1
    assert later.choices == ["[2]", "[4]", "[5]", "[6]", "[7]", "[8]"]
    assert (last.reward, last.success, env.details()) == (reward, reward > 0, {"seat": seat})
    assert last.signals == {
        "reward_seat_0": 1,
        "reward_seat_1": -1,
        "win": 0,
        "draw": 0,
        "loss": 0,
        result: 1,
    }


def test_a_draw_is_no_success_and_two_orders_of_moves_meet():
    env = TextArena(opponent="self", seat=0)
    one, other = play(env, "012435768", seed=1), play(env, "210435768", seed=1)
    assert one[-1].signals["draw"] == 1 and not one[-1].success and env.details() == {"seat": 0}
    assert one[0].observation.state != other[0].observation.state
    assert one[2].observation.state == other[2].observation.state


def test_a_seat_never_sees_the_others_card_and_keeps_its_choices_after_a_slip():
    env = TextArena("KuhnPoker-v0", opponent="self", options={"max_rounds": 1})
    first = env.reset(deal(0), 0)
    slip, second = env.step("[fold]"), env.step("[bet]").observation
    assert not slip.valid and slip.observation.choices == first.choices == ["[check]", "[bet]"]
    assert second.choices == ["[fold]", "[call]"] and (first.actor, second.actor) == ("opponent", None)
    assert first.content.count("Your card is") == second.content.count("Your card is") == 1
    assert env.step("[fold]").reward == -1


@pytest.mark.parametrize("game", ["TicTacToe-v0", "KuhnPoker-v0", "SimpleTak-v0", "Othello-v0", "PigDice-v0"])
def test_listed_moves_are_legal_and_the_random_opponent_can_be_beaten_or_win(game):
    rng, ends = random.Random(0), []
    for seed in range(12):
        outcomes = play_out(TextArena(game), deal(seed), lambda env, seen: rng.choice(seen.choices))
        assert all(o.valid and not o.unscored and not o.observation.actor for o in outcomes)
        ends.append(outcomes[-1].reward)
    assert {1, -1} <= set(ends)


def test_a_users_opponent_plays_and_its_forfeit_is_not_a_win(tmp_path):
    (file := tmp_path / "rivals.py").write_text(OPPONENTS)
    env = TextArena(opponent=f"{file}:first_free")
    assert play(env, "678")[-1].success and "You are Player 0" in env.instructions
    assert play(env, "xx")[-1].reward == -1
    assert "forfeited" in play(TextArena(opponent=f"{file}:mute"), "4")[-1].unscored


def test_invalid_moves_earn_no_partial_credit():
    env = TextArena("GuessTheNumber-v0", players=1)
    outcomes = play(env, ["[10]", "?", "?"])
    assert env.bare.close()[0][0] > 0.5  # What the game itself would pay.
    assert [(o.valid, o.reward) for o in outcomes] == [(True, 0), (False, 0), (False, 0)]
    assert play(env, [f"[{env.bare.game_number}]"])[-1].success


def test_word_games_download_nothing(monkeypatch):
    monkeypatch.setattr("nltk.download", lambda *names, **how: pytest.fail("it asked for a download"))
    monkeypatch.setattr("nltk.data.path", [])
    with pytest.raises(SaltusError, match=r"run python -m nltk\.downloader words"):
        TextArena("Hangman-v0", players=1)


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"game": "TicTacTo-v0"}, "did you mean 'TicTacToe-v0'"),
        ({"players": 1}, "does not suit"),
        ({"players": 1, "opponent": "self"}, "are for two players"),
        ({"options": {"size": 4}}, "cannot make"),
        ({"game": "Nim-v0", "seat": 1}, "does not list its moves"),
    ],
)
def test_mistakes_are_named(settings, why):
    with pytest.raises(SaltusError, match=why):
        TextArena(**settings).reset(deal(0), 0)


def test_games_that_share_the_global_generator_do_not_disturb_each_other():
    assert_sound("textarena", game="KuhnPoker-v0")
