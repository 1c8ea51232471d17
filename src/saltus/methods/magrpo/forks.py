"""MAGRPO's forking rule, which grows a full tree of joint actions."""

from typing import Annotated

from pydantic import Field

from saltus.declarations import declare
from saltus.errors import SaltusError
from saltus.recipe.schema import Recipe
from saltus.rollout.tree import WHOLE_GROUP, Plans, Tree

DEPTH = 2


def _check_room(recipe: Recipe) -> None:
    budget, depth = recipe.rollout.group_size, int(recipe.source["forks"].get("depth", DEPTH))
    width = int(recipe.source.get("roots", budget // 2))
    if width < 2:
        raise SaltusError("the rule full_tree compares a node's actions; set source.roots to 2 or more")
    if width**depth > budget:
        raise SaltusError(
            f"a full tree of {width} actions a node and {depth} turns has {width**depth} episodes; "
            "raise rollout.group_size to that, or lower source.roots or source.forks.depth"
        )


@declare(check=_check_room, gives=[WHOLE_GROUP])
def full_tree(tree: Tree, depth: Annotated[int, Field(gt=0, le=32)] = DEPTH) -> Plans:
    """Sample `source.roots` actions at every node of the first `depth` turns."""
    yield tree.fresh(tree.roots)
    for turn in range(1, depth):
        unfinished = [episode for episode in tree.sound if len(episode.steps) > turn]
        # An episode's own step is the first action at its node, so each needs one branch fewer.
        yield [tree.fork(episode, turn) for episode in unfinished for _ in range(tree.roots - 1)]
