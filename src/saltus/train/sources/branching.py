"""Groups that grow as trees: a budget, and a rule for where to fork."""

import inspect
import logging
from collections.abc import Sequence
from dataclasses import replace
from random import Random
from statistics import fmean
from typing import Any, Literal

from pydantic import PositiveInt

from saltus.credit import Assignment
from saltus.credit.keying import load_keys
from saltus.errors import SaltusError, locate
from saltus.loop import on_loop
from saltus.records import COPIED, Call, Episode
from saltus.rollout import Arena, Attempt, branching
from saltus.rollout.branching import Plans, Tree
from saltus.rollout.branching.probe import check_forks
from saltus.rollout.played import edited
from saltus.rollout.trails import Trail, close_copies
from saltus.train.settings import Recipe
from saltus.train.slot import Slot
from saltus.train.sources.rollouts import Memory, Metrics, Source, Supplies, draw, grouped, play_late

log = logging.getLogger("saltus")
FORKS = Slot("source.forks", "rule", branching.BUILT_IN, lambda part: 1, default="least_certain")


class Forking(Source):
    """What the sources that fork have in common."""

    forks = True
    replayable = False

    def __init__(self, supplies: Supplies, copies: bool = False) -> None:
        super().__init__(supplies)
        self._fresh: list[Episode] = []
        self._spare = 0
        if supplies.scratch:
            check_forks(
                supplies.arena.make_env, supplies.tasks.splits["train"], supplies.arena.settings, copies
            )

    def play(self, attempts: Sequence[Attempt]) -> list[Episode]:
        arena = self.supplies.arena
        assert isinstance(arena, Arena)
        played = play_late(replace(arena, goes_on=True), attempts) if self._fresh else arena.play(attempts)
        self._fresh += [episode for episode in played if not episode.fork]
        return played

    def observe(self, update: int, episodes: list[Episode], credit: Assignment, memory: Memory) -> Metrics:
        """Branches are no fair sample of the policy, so the success of the others is given apart."""
        found = {"branches": sum(bool(episode.fork) for episode in episodes), "replays": self._spare}
        fresh, self._fresh, self._spare = self._fresh, [], 0
        return found | ({"fresh_success": fmean(bool(e.success) for e in fresh)} if fresh else {})


class Branching(Forking):
    """`rollout.group_size` is the budget. `roots` of it, by default half, start from the beginning.

    `loss_on` says which tokens train: each once, every path from the start with its copies, or the roots'.
    With `copies`, a branch starts from the environment's `fork()` if it has one, and not by a replay.
    """

    def __init__(
        self,
        supplies: Supplies,
        forks: dict[str, Any] | None = None,
        roots: PositiveInt | None = None,
        loss_on: Literal["own", "paths", "roots"] = "own",
        copies: bool = True,
    ) -> None:
        super().__init__(supplies, copies)
        self._table, self.roots, self.loss_on, self.copies = forks or {}, roots, loss_on, copies
        self._keys, self._unforked = load_keys(supplies.keys), 0

    @staticmethod
    def check(recipe: Recipe) -> None:
        FORKS.resolve(table := recipe.source.get("forks", {}))
        if not inspect.isgeneratorfunction(rule := FORKS.load(table)[0]):
            raise SaltusError("source.forks must name a generator, which yields lists of what to play")
        if recipe.cluster.server and getattr(rule, "reads_entropy", False):
            raise SaltusError("this rule for forks needs entropies, which a server does not give")
        if recipe.source.get("roots", 1) >= recipe.rollout.group_size:
            raise SaltusError("source.roots leaves no room for a branch; raise rollout.group_size")
        if check := getattr(rule, "check", None):
            check(recipe)

    def next_batch(self, update: int, memory: Memory) -> list[Episode]:
        arena, rule = self.supplies.arena, FORKS.load(self._table)[0]
        assert isinstance(arena, Arena)
        template, budget = arena.engine.template, arena.settings.group_size
        plain = grouped(self.supplies.order, draw(memory, arena.settings.tasks), 1, update)
        measure, trail = getattr(rule, "reads_entropy", False), Trail() if self.copies else None
        firsts = [replace(own, measure=measure, trail=trail) for own in plain]
        roots, words = self.roots or budget // 2, len(template.tokenizer)
        trees = [
            Tree(own, budget, roots, words, template.decode, Random(own.own_seed), self._keys)
            for own in firsts
        ]
        growing = [(tree, self._plans(tree, getattr(rule, "fills", True))) for tree in trees]
        try:
            # All groups' plans are played together, so that the sampler's batches stay full.
            while planned := [(tree, own) for tree, plans in growing if (own := next(plans, None))]:
                played = iter(self.play([attempt for _, own in planned for attempt in own]))
                for tree, own in planned:
                    tree.grow([next(played) for _ in own])
        finally:
            trails = [own.trail for tree in trees for own in tree.attempts.values() if own.trail]
            on_loop(close_copies(trails, arena.settings.step_timeout))
        self._unforked = 0 if any(e.fork for tree in trees for e in tree.episodes) else self._unforked + 1
        if self._unforked == 5:
            log.warning("source.forks has kept no branch for 5 updates, so the groups are plain ones")
        self._spare = sum(len(tree.discarded) for tree in trees)
        return [episode for tree in trees for episode in self._with_losses(tree)]

    def _plans(self, tree: Tree, fills: bool) -> Plans:
        name = self._table.get("name", FORKS.default)
        try:
            for plans in FORKS.bind(self._table)(tree):
                if not isinstance(plans, list) or not all(isinstance(own, Attempt) for own in plans):
                    raise SaltusError(
                        f"the rule {name} must yield lists of tree.fork(...) and tree.fresh(...)"
                    )
                if len(plans) > tree.room:
                    raise SaltusError(
                        f"the rule {name} asked for {len(plans)} episodes, with room for {tree.room}"
                    )
                tree.latest = []
                yield from filter(None, [plans])
        except SaltusError:
            raise
        except Exception as error:
            raise SaltusError(f"the rule {name} raised {locate(error)}") from error
        if fills and tree.room:
            yield tree.fresh(tree.room)

    def _with_losses(self, tree: Tree) -> list[Episode]:
        if self.loss_on == "roots":
            return [edited(own, Call.without_loss) if own.fork else own for own in tree.episodes]
        if self.loss_on == "paths":
            return [_as_drawn(episode, tree) for episode in tree.episodes]
        return tree.episodes


def _as_drawn(episode: Episode, tree: Tree) -> Episode:
    """Its copied tokens get back the origins that they had where they were drawn."""
    if not (fork := tree.attempts[episode.id].fork):
        return episode
    steps = list(episode.steps)
    for turn, (step, original) in enumerate(zip(steps, _as_drawn(fork.parent, tree).steps, strict=False)):
        unused = list(original.calls)
        steps[turn] = replace(step, calls=tuple(_uncopied(call, unused) for call in step.calls))
    return replace(episode, steps=tuple(steps))


def _uncopied(call: Call, unused: list[Call]) -> Call:
    """Not by its place in the step: calls made side by side are recorded as they end, and copies at once."""
    kept = call.origins.count(COPIED)
    for at, drawn in enumerate(unused if kept else ()):
        if (drawn.role, drawn.prompt, drawn.reply[:kept]) == (call.role, call.prompt, call.reply[:kept]):
            return replace(call, origins=unused.pop(at).origins[:kept] + call.origins[kept:])
    return call
