"""Forks between turns: where the model was unsure, or everywhere."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, NonNegativeFloat, PositiveInt

from saltus.credit import tree as credit_tree
from saltus.engine.uncertainty import TOP_ENTROPY
from saltus.errors import SaltusError
from saltus.parts import marked
from saltus.records import Episode, Step
from saltus.rollout.attempts import Attempt
from saltus.rollout.branching.tree import Plans, Tree, cycled, reads_entropy
from saltus.rollout.played import is_sound

if TYPE_CHECKING:
    from saltus.train.settings import Recipe

DEPTH = 2


def _opening_entropy(tree: Tree, step: Step, tokens: int) -> float:
    found = [value for call in step.calls for value in call.signals.get(TOP_ENTROPY, ())]
    return sum(found[:tokens]) / math.log(tree.vocabulary)


def _as_they_go(
    tree: Tree, roots: int, tries: int, tokens: int, chance: Callable[[float, int], float]
) -> Plans:
    """Episodes advance together, a turn a round. After each turn, one that goes on may be forked.

    `chance` gets the rise in entropy since the first turn, and how many rounds in a row have forked.
    It looks only backwards, so it does not matter that each episode has already been played to its end.
    """
    yield tree.fresh(roots)
    going: list[tuple[Episode, int]] = [(episode, 0) for episode in tree.latest]  # With its first round.
    streak = 0
    for now in itertools.count(1):
        going = [(e, began) for e, began in going if is_sound(e) and len(e.steps) > now - began]
        plans, starts = list[Attempt](), list[int]()
        for episode, began in going:
            first, latest = (_opening_entropy(tree, episode.steps[t], tokens) for t in (0, now - began - 1))
            for _ in range(tries):
                if len(plans) < tree.room and tree.draw.random() < chance(latest - first, streak):
                    plans.append(tree.fork(episode, now - began))
                    starts.append(began)
        streak = streak + 1 if plans else 0
        if not tree.room:
            return
        if not going:
            plans, starts = tree.fresh(1), [now]
        if plans:
            yield plans
            going += zip(tree.latest, starts, strict=True)


@reads_entropy
def entropy_rise(
    tree: Tree, alpha: float = 0.5, beta: float = 0.2, tries: PositiveInt = 1, tokens: PositiveInt = 20
) -> Plans:
    """ARPO: fork after a turn with the chance alpha + beta * (its entropy - the first turn's)."""
    yield from _as_they_go(tree, tree.roots, tries, tokens, lambda rise, streak: alpha + beta * rise)


@reads_entropy
def entropy_balance(
    tree: Tree,
    beta: float = 0.2,
    penalty: NonNegativeFloat = 0.05,
    probe: bool = True,
    tries: PositiveInt = 1,
    tokens: PositiveInt = 20,
) -> Plans:
    """AEPO: as ARPO, but less after forks in a row. With `probe`, a spare episode decides on the roots."""
    roots = tree.roots
    if probe:
        yield tree.fresh(1)
        tree.discard(spare := tree.latest[0])
        if entropies := [_opening_entropy(tree, step, tokens) for step in spare.steps]:
            share = 1 / (1 + math.exp(-0.5 * (entropies[0] - fmean(entropies))))
            roots = min(int(tree.budget * share) + 1, tree.budget)

    def chance(rise: float, streak: int) -> float:
        left = 1 - penalty * streak
        return 1 - 0.5 / left + beta * rise if left > 0 else 0.0

    yield from _as_they_go(tree, roots, tries, tokens, chance)


def uncertain_turns(tree: Tree, rounds: PositiveInt = 2, penalty: NonNegativeFloat = 0.05) -> Plans:
    """AT2PO: in each round, draw again the turns that were most surprising and have the fewest siblings."""
    yield tree.fresh(tree.roots)
    for left in range(rounds, 0, -1):
        if not (sound := tree.sound):
            return
        ids = credit_tree.nodes(sound)
        before = credit_tree.parents(sound, ids).tolist()
        places = [(episode.id, turn) for episode in sound for turn in range(len(episode.steps))]
        node, children = dict(zip(places, ids.tolist(), strict=True)), Counter(before)
        scored: list[tuple[float, Episode | None, int]] = [
            (e.steps[t].surprise - penalty * (children[before[node[e.id, t]]] - 1), e, t)
            for e, t in tree.own_turns()
            if t < len(e.steps) - 1
        ]
        scored.append((-penalty * (children[len(before)] - 1), None, 0))  # The root.
        best = cycled(sorted(scored, key=lambda own: -own[0]), math.ceil(tree.room / left))
        yield [tree.fork(e, turn) if e else tree.fresh(1)[0] for _, e, turn in best]


def _check_room(recipe: "Recipe") -> None:
    budget, depth = recipe.rollout.group_size, int(recipe.source["forks"].get("depth", DEPTH))
    if (width := int(recipe.source.get("roots", budget // 2))) < 2:
        raise SaltusError("the rule full_tree compares a node's actions; set source.roots to 2 or more")
    if (leaves := width**depth) > budget:
        raise SaltusError(
            f"a full tree of {width} actions a node and {depth} turns has {leaves} episodes; "
            "raise rollout.group_size to that, or lower source.roots or source.forks.depth"
        )


@marked(check=_check_room, fills=False)
def full_tree(tree: Tree, depth: Annotated[int, Field(gt=0, le=32)] = DEPTH) -> Plans:
    """MAGRPO: as many actions at every node of the first `depth` turns as there are roots."""
    yield tree.fresh(tree.roots)
    for turn in range(1, depth):
        going = [episode for episode in tree.sound if len(episode.steps) > turn]
        # An episode's own step is the first action at its node, so each needs one branch fewer.
        yield [tree.fork(episode, turn) for episode in going for _ in range(tree.roots - 1)]
