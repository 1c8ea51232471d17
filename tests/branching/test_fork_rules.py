"""What a forking rule can ask of its tree."""

import pytest
from support.registered import loaded
from support.trees import follow, root, rule_of, turn

from saltus import SaltusError

RULES = loaded("forks")


@pytest.mark.parametrize("place", [(-1,), (2,), (1, 1), (1, 0, 2)])
def test_a_place_that_the_episode_lacks_is_refused(place):
    def rule(tree):
        yield tree.fresh(1)
        yield [tree.fork(tree.latest[0], *place)]

    with pytest.raises(SaltusError, match="which it does not have"):
        follow(rule, [root("", 2)], 2)


def test_magrpo_forks_at_every_node_that_has_a_next_turn():
    _, rounds = follow(RULES["full_tree"], [root("", 3), root("", 1)], 8, depth=3)
    assert rounds == [[None, None], [(0, 1, 0, 0)], [(0, 2, 0, 0), (2, 2, 0, 0)]]


@pytest.mark.parametrize("method", ["arpo", "aepo"])
def test_the_settings_of_the_chance_to_fork(method):
    def forks(**settings):
        late_rise = root("", [turn(1.0, 0.0), turn(1.0, 1.0), turn(0.0)])
        settings |= {"probe": False} if method == "aepo" else {}
        _, rounds = follow(rule_of(method), [late_rise] * 3, 3, roots=1, luck=0.6, **settings)
        return [plan for plan in rounds[1] if plan]

    # After the second turn, the chance is 0.5 + beta.
    assert forks() == [(0, 2, 0, 0)] and forks(tries=2) == 2 * forks()
    assert forks(beta=0.05) == forks(tokens=1) == []


def test_two_notes_on_an_episode_are_both_kept():
    def rule(tree):
        yield tree.fresh(1)
        [episode] = tree.latest
        tree.note(episode, first=1)
        tree.note(episode, second=2)

    assert follow(rule, [root("", 1)], 2)[0].episodes[0].metadata == {"first": 1, "second": 2}
