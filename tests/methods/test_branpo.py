"""BranPO: its search and its advantages, worked out by hand."""

from support.trees import assert_advantages, follow, grown, root, rule_of


def test_branpo_searches_backwards_and_keeps_only_a_contrast():
    fresh = [root("", 4), root("", 4, ending="reply_length"), root("", 3, 1)]
    tree, rounds = follow(
        rule_of("branpo"), fresh, 6, outcome=lambda fork: (1, float(fork.step == 1 or fork.parent.success))
    )
    assert [[step for parent, step, _, _ in plans if parent == 0] for plans in rounds[1:]] == [
        [3], [3], [2], [2], [1]
    ]  # fmt: skip
    assert [step for plans in rounds[1:] for parent, step, _, _ in plans if parent] == [2, 2, 1, 1]
    assert [e.fork.step for e in tree.episodes if e.fork] == [1] and len(tree.discarded) == 8
    assert [e.metadata.get("suffix_from") for e in tree.episodes[:3]] == [1, None, 1]


def test_branpo_judges_prefixes_and_suffixes_apart_and_masks_the_longer():
    a, c = root("a", 3, 1), root("c", 2, 0, metadata={"suffix_from": 1})
    group = [a, grown("b", a, 1, 1, 1), c]
    z, third = 0.5**0.5, 3**-0.5
    assert_advantages(group, "branpo", [[z, 0, 0], [z, third], [-z, -2 * third]])
