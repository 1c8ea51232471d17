"""ARPO: where it forks, worked out by hand."""

from support.trees import follow, root, rule_of, turn

RISING, FALLING = root("", [turn(1.0), turn(2.0), turn(0.0)]), root("", [turn(1.0), turn(0.0), turn(0.0)])


def test_arpo_forks_where_entropy_has_risen():
    # After the first turn both have the chance 0.5; after the second, 0.7 and 0.3.
    _, rounds = follow(rule_of("arpo"), [RISING, FALLING, FALLING], 4, roots=2, luck=0.6)
    assert rounds == [[None, None], [(0, 2, 0, 0)], [None]]
    _, rounds = follow(rule_of("arpo"), [RISING, FALLING], 5, luck=0.4)
    assert rounds[1:] == [[(0, 1, 0, 0), (1, 1, 0, 0)], [(0, 2, 0, 0)]]
