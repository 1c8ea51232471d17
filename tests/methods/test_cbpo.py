"""CBPO: its forks and advantages, worked out by hand."""

import pytest
from support.trees import assert_advantages, credit, follow, grown, root, rule_of, turn

from saltus import SaltusError
from saltus.credit import estimator


def test_as_it_ships_it_forks_at_the_papers_windows():
    episode = root("", [turn(*[0.0] * 64, *[0.1] * 20)])
    # The second window scores 0.2 + 2 * 0.1, then 0.303 and 0.258. The first scores 0.2, under the threshold.
    assert follow(rule_of("cbpo"), [episode], 8)[1][1] == [(0, 0, 0, 64)] * 3


def test_cbpo_spreads_its_forks_and_stops_below_the_threshold():
    one, other = root("", [turn(0.0, 0.0, 0.1), turn(0.1)]), root("", [turn(0.0, 0.0, 0.06, 0.06)])
    # 0.4, 0.303 and 0.258 for the first; 0.32 and then 0.243 for the second, which is below 0.25.
    _, rounds = follow(rule_of("cbpo"), [one, other], 16, window=2, every=2)
    assert rounds[1] == [(0, 0, 0, 2), (1, 0, 0, 2), (0, 0, 0, 2), (0, 0, 0, 2)]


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
    _, rounds = follow(rule_of("cbpo"), WINDOWS, 16, window=2, every=2, **settings)
    assert [plan[0] for plan in rounds[1]] == parents


def test_cbpo_shares_prefixes_and_strengthens_the_fork_that_mattered():
    a = root("a", 3, 1)
    group = [a, grown("b", a, 1, 2, 0), grown("c", a, 2, 1, 1), root("d", 1, 0)]
    z = 0.75**0.5  # The forks' deviations are 0.5 and 0, so their Z is 1 and -1, clipped to z / 2.
    expected = [[0, (1.1 * z + z) / 2, 0.9 * z], [-1.1 * z] * 3, [0.9 * z] * 3, [-z]]
    assert_advantages(group, "cbpo", expected)
    assert credit(group, "cbpo", phi=4)[1].advantages == pytest.approx([-1.05 * z] * 3, abs=1e-4)
    with pytest.raises(SaltusError, match="eta below phi"):
        estimator("cbpo", eta=2.0)
