"""Where each rule forks, on cases worked out by hand."""

from dataclasses import replace

import pytest
from support.registered import loaded
from tree_cases import follow, root, turn

from saltus import SaltusError
from saltus.credit.keying import load_keys
from saltus.credit.keys import SKIPPED

RULES = loaded("forks")

RISING, FALLING = root("", [turn(1.0), turn(2.0), turn(0.0)]), root("", [turn(1.0), turn(0.0), turn(0.0)])


def test_arpo_forks_where_entropy_has_risen():
    # After the first turn both have the chance 0.5; after the second, 0.7 and 0.3.
    _, rounds = follow(RULES["entropy_rise"], [RISING, FALLING, FALLING], 4, roots=2, luck=0.6)
    assert rounds == [[None, None], [(0, 2, 0, 0)], [None]]
    _, rounds = follow(RULES["entropy_rise"], [RISING, FALLING], 5, luck=0.4)
    assert rounds[1:] == [[(0, 1, 0, 0), (1, 1, 0, 0)], [(0, 2, 0, 0)]]


def test_aepo_splits_its_budget_and_tires_of_forking():
    flat = root("", [turn(1.0)] * 4)
    tree, rounds = follow(RULES["entropy_balance"], [flat] * 17, 16, luck=0.99)
    assert list(map(len, rounds[:2])) == [1, 9] and len(tree.discarded) == 1
    # 16 * sigmoid(0.5 * (5 - 3)) is 11.7.
    _, rounds = follow(RULES["entropy_balance"], [root("", [turn(5.0), turn(1.0)])] * 17, 16, luck=0.99)
    assert len(rounds[1]) == 12
    # The chance is 0.5, then 1 - 0.5 / 0.95 = 0.474, and after a round without a fork 0.5 again.
    _, rounds = follow(RULES["entropy_balance"], [flat], 3, luck=0.48, probe=False)
    assert rounds[1:] == [[(0, 1, 0, 0)], [(0, 3, 0, 0)]]
    _, rounds = follow(RULES["entropy_balance"], [flat], 3, luck=0.48, probe=False, penalty=0)
    assert rounds[1:] == [[(0, 1, 0, 0)], [(0, 2, 0, 0)]]


def test_at2po_draws_surprising_turns_again_but_no_leaf():
    one = root("", [turn(0.0, surprise=s) for s in (0.52, 0.5, 9)])
    other = root("", [turn(0.0, surprise=s) for s in (0.1, 0.48, 9)])
    # Scores: 0.47, 0.5, 0.05, 0.48. The first branch's own turn has 1 - 0.05, and is then the best.
    _, rounds = follow(RULES["uncertain_turns"], [one, other], 5)
    assert rounds[1:] == [[(0, 1, 0, 0), (1, 1, 0, 0)], [(0, 1, 0, 0)]]
    _, rounds = follow(RULES["uncertain_turns"], [root("", 1)] * 3, 3, roots=2, rounds=1)
    assert rounds[1:] == [[None]]


def test_appo_keeps_the_unsure_token_and_skips_spaces():
    one = root("", [turn(0.0, 9.0, 3.0, reply=(2, 0, 2)), turn(0.0)])  # Z is 1.63 at the space, then 0.
    other = root("", [turn(0.1), turn(0.2, 0.1)])  # 1.41, for all its low entropy.
    _, rounds = follow(RULES["uncertain_tokens"], [one, other], 4)
    assert rounds[1] == [(1, 1, 0, 1), (0, 0, 0, 3)]


def test_cbpo_spreads_its_forks_and_stops_below_the_threshold():
    one, other = root("", [turn(0.0, 0.0, 0.1), turn(0.1)]), root("", [turn(0.0, 0.0, 0.06, 0.06)])
    # 0.4, 0.303 and 0.258 for the first; 0.32 and then 0.243 for the second, which is below 0.25.
    _, rounds = follow(RULES["uncertain_windows"], [one, other], 16, window=2, every=2)
    assert rounds[1] == [(0, 0, 0, 2), (1, 0, 0, 2), (0, 0, 0, 2), (0, 0, 0, 2)]


def test_branpo_searches_backwards_and_keeps_only_a_contrast():
    fresh = [root("", 4), root("", 4, ending="reply_length"), root("", 3, 1)]
    tree, rounds = follow(
        RULES["contrasts"], fresh, 6, outcome=lambda fork: (1, float(fork.step == 1 or fork.parent.success))
    )
    assert [[step for parent, step, _, _ in plans if parent == 0] for plans in rounds[1:]] == [
        [3], [3], [2], [2], [1]
    ]  # fmt: skip
    assert [step for plans in rounds[1:] for parent, step, _, _ in plans if parent] == [2, 2, 1, 1]
    assert [e.fork.step for e in tree.episodes if e.fork] == [1] and len(tree.discarded) == 8
    assert [e.metadata.get("suffix_from") for e in tree.episodes[:3]] == [1, None, 1]


def test_murphy_expands_the_most_promising_failures():
    def scored(*scores):
        return root("", [turn(0.0, signals={"score": score}) for score in scores])

    fresh = [scored(0, 0), scored(1), scored(0.5, 0)]
    _, rounds = follow(RULES["failed_attempts"], fresh, 6, width=3, score="score")
    assert rounds[1:] == [[(2, 1, 0, 0), (2, 1, 0, 0), (0, 1, 0, 0)]]
    with pytest.raises(SaltusError, match="no such signal"):
        follow(RULES["failed_attempts"], fresh, 6, score="scor")


def test_murphy_goes_on_past_a_turn_without_a_decision():
    _, rounds = follow(RULES["failed_attempts"], [root("", [turn(0.0), turn(), turn(0.0)])], 2, width=2)
    assert rounds[1:] == [[(0, 2, 0, 0)]]


@pytest.mark.parametrize("place", [(-1,), (2,), (1, 1), (1, 0, 2)])
def test_a_place_that_the_episode_lacks_is_refused(place):
    def rule(tree):
        yield tree.fresh(1)
        yield [tree.fork(tree.latest[0], *place)]

    with pytest.raises(SaltusError, match="which it does not have"):
        follow(rule, [root("", 2)], 2)


@pytest.mark.parametrize("luck", [0.0, 0.9])
def test_ours_forks_where_the_value_is_least_certain(luck):
    def path(states, reward):
        return root("", [turn(0.0, state=state) for state in states], reward)

    # At M the outcomes differ; at N they agree, and S has twice the visits.
    fresh = [path("SM", 1), path("SM", 0), path("SN", 1), path("SN", 1)]
    assert follow(RULES["least_certain"], fresh, 5, luck=luck)[1][1] == [(0, 1, 0, 0)]
    # With nothing earned, it is the state seen least, by the shortest way there.
    fresh = [path("SASAB", 0), path("SBAS", 0)]
    assert follow(RULES["least_certain"], fresh, 3, luck=luck)[1][1] == [(1, 1, 0, 0)]


@pytest.mark.parametrize(("settings", "forked"), [({}, 4), ({"prior": 1e-3, "gamma": 1}, 0)])
def test_ours_doubts_a_state_seen_once_only_by_its_prior(settings, forked):
    paths = [("SM", 1), ("SM", 0), ("SM", 1), ("SM", 0), ("SN", 1)]
    fresh = [root("", [turn(0.0, state=state) for state in states], reward) for states, reward in paths]
    assert follow(RULES["least_certain"], fresh, 6, **settings)[1][1] == [(forked, 1, 0, 0)]


def test_ours_sees_the_states_that_credit_sees():
    def rooms(group):
        """A state's first letter. Steps at X do not count."""
        return [
            replace(
                e, steps=tuple(SKIPPED if s.state == "X" else replace(s, state=s.state[0]) for s in e.steps)
            )
            for e in group
        ]

    def path(states, reward):
        return root("", [turn(0.0, state=state) for state in states.split()], reward)

    # Only to the key are M1 and M2 one state, at which the outcomes differ.
    fresh = [path("S X M1", 1), path("S X M2", 0), path("S N", 1), path("S N", 1), path("X", 1)]
    assert follow(RULES["least_certain"], fresh, 6, keys=load_keys(rooms), rounds=1)[1][1] == [(0, 2, 0, 0)]
    assert follow(RULES["least_certain"], fresh, 6, rounds=1)[1][1] != [(0, 2, 0, 0)]


def test_magrpo_forks_at_every_node_that_has_a_next_turn():
    _, rounds = follow(RULES["full_tree"], [root("", 3), root("", 1)], 8, depth=3)
    assert rounds == [[None, None], [(0, 1, 0, 0)], [(0, 2, 0, 0), (2, 2, 0, 0)]]


WINDOWS = [root("", [turn(0.0, 0.0, 0.1), turn(0.1)]), root("", [turn(0.0, 0.0, 0.06, 0.06)])]


@pytest.mark.parametrize(
    ("settings", "parents"),
    [
        ({"per_path": 1}, [0, 1]),
        ({"per_node": 2}, [0, 1, 0]),
        ({"least": 0.31}, [0, 1]),
        ({"path_decay": 0, "node_decay": 0}, [0, 0, 0, 1, 1, 1]),
        ({"least": 0.1, "per_node": 1}, [0, 1, 0, 1]),
        ({"least": 0.1, "per_node": 1, "candidates": 1}, [0, 1]),
    ],
)
def test_cbpos_limits(settings, parents):
    _, rounds = follow(RULES["uncertain_windows"], WINDOWS, 16, window=2, every=2, **settings)
    assert [plan[0] for plan in rounds[1]] == parents


@pytest.mark.parametrize("rule", ["entropy_rise", "entropy_balance"])
def test_the_settings_of_the_chance_to_fork(rule):
    def forks(**settings):
        late_rise = root("", [turn(1.0, 0.0), turn(1.0, 1.0), turn(0.0)])
        settings |= {"probe": False} if rule == "entropy_balance" else {}
        _, rounds = follow(RULES[rule], [late_rise] * 3, 3, roots=1, luck=0.6, **settings)
        return [plan for plan in rounds[1] if plan]

    # After the second turn, the chance is 0.5 + beta.
    assert forks() == [(0, 2, 0, 0)] and forks(tries=2) == 2 * forks()
    assert forks(beta=0.05) == forks(tokens=1) == []


def test_at2po_without_its_penalty_goes_by_surprise_alone():
    one, other = (root("", [turn(0.0, surprise=s) for s in own]) for own in [(0.52, 0.5, 9), (0.1, 0.48, 9)])
    assert follow(RULES["uncertain_turns"], [one, other], 3, penalty=0)[1][1] == [(0, 0, 0, 0)]
