"""Rules for where to fork.

A rule is a generator, `f(tree, **settings)`. It yields lists of `tree.fork(...)` and `tree.fresh(...)`,
and when it goes on, those have been played and are in `tree.latest`.
"""

from saltus.parts import Part
from saltus.rollout.branching.at_tokens import uncertain_tokens, uncertain_windows
from saltus.rollout.branching.at_turns import entropy_balance, entropy_rise, full_tree, uncertain_turns
from saltus.rollout.branching.by_outcome import contrasts, failed_attempts, least_certain
from saltus.rollout.branching.tree import Plans, Tree

__all__ = ["Plans", "Tree"]

_BY_ENTROPY = (entropy_rise, entropy_balance, uncertain_turns, uncertain_tokens, uncertain_windows)
BUILT_IN: dict[str, Part] = {
    rule.__name__: rule for rule in (*_BY_ENTROPY, contrasts, failed_attempts, least_certain, full_tree)
}
