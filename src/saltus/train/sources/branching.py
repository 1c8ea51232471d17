"""Groups that grow as trees: a budget, and a rule for where to fork."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from random import Random
from statistics import fmean
from typing import Any, Literal

from pydantic import PositiveInt

from saltus.aio import run_sync
from saltus.credit import Assignment
from saltus.credit.keying import load_keys
from saltus.declarations import declare
from saltus.errors import SaltusError, locate
from saltus.recipe.kinds import BoundForks
from saltus.recipe.schema import Recipe
from saltus.records import COPIED, Call, Episode
from saltus.rollout import Attempt
from saltus.rollout.fork_checks import check_forks
from saltus.rollout.played import edited
from saltus.rollout.trails import Trail, close_copies
from saltus.rollout.tree import WHOLE_GROUP, Plans, Tree
from saltus.train.sources.base import (
    NO_REPLAY,
    Memory,
    Metrics,
    Source,
    SourceContext,
    draw,
    grouped,
    play_late,
)

log = logging.getLogger("saltus")


@declare(needs=["environment", "repeatable"], prevents=[*NO_REPLAY, "resampling"])
class Forking(Source):
    """What the sources that fork have in common."""

    def __init__(self, supplies: SourceContext, copies: bool = False) -> None:
        super().__init__(supplies)
        self._fresh: list[Episode] = []
        self._spare = 0
        if supplies.scratch:
            check_forks(
                supplies.arena.make_env, supplies.tasks.splits["train"], supplies.arena.settings, copies
            )

    def play(self, attempts: Sequence[Attempt]) -> list[Episode]:
        arena = self.supplies.arena
        played = play_late(replace(arena, goes_on=True), attempts) if self._fresh else arena.play(attempts)
        self._fresh += [episode for episode in played if not episode.fork]
        return played

    def observe(self, update: int, episodes: list[Episode], credit: Assignment, memory: Memory) -> Metrics:
        """Branches are no fair sample of the policy, so the success of the others is given apart."""
        found = {"branches": sum(bool(episode.fork) for episode in episodes), "replays": self._spare}
        fresh, self._fresh, self._spare = self._fresh, [], 0
        return found | ({"fresh_success": fmean(bool(e.success) for e in fresh)} if fresh else {})


def _bind_rule(table: Mapping[str, Any] | None) -> BoundForks:
    return BoundForks(table or {}, place="source.forks")


def _needs(settings: Mapping[str, Any]) -> set[str]:
    """With `copies`, the source finds out for itself whether the environment can be forked."""
    return {"environment", *["repeatable"] * (not settings["copies"]), *_bind_rule(settings["forks"]).needs}


def _check(recipe: Recipe) -> None:
    source = recipe.source.settings
    rule = _bind_rule(source["forks"])
    if not inspect.isgeneratorfunction(rule.part):
        raise SaltusError("source.forks must name a generator, which yields lists of what to play")
    if (source["roots"] or 1) >= recipe.rollout.group_size:
        raise SaltusError("source.roots leaves no room for a branch; raise rollout.group_size")
    if "pairs" in recipe.select.gives and source["loss_on"] != "paths":
        raise SaltusError(
            'a pair would count a shared beginning for one side only; set source.loss_on = "paths"'
        )
    rule.check(recipe)


@declare(needs=_needs, check=_check)
class Branching(Forking):
    """`rollout.group_size` is the budget. `roots` of it, by default half, start from the beginning.

    `loss_on` says which tokens train: each once, every path from the start with its copies, or the roots'.
    With `copies`, a branch starts from the environment's `fork()` if it has one, and not by a replay.
    """

    def __init__(
        self,
        supplies: SourceContext,
        forks: dict[str, Any] | None = None,
        roots: PositiveInt | None = None,
        loss_on: Literal["own", "paths", "roots"] = "own",
        copies: bool = True,
    ) -> None:
        super().__init__(supplies, copies)
        self.rule, self.roots, self.loss_on, self.copies = _bind_rule(forks), roots, loss_on, copies
        self._keys, self._unforked = load_keys(supplies.keys), 0

    def next_batch(self, update: int, memory: Memory) -> list[Episode]:
        arena = self.supplies.arena
        template, budget = arena.engine.template, arena.settings.group_size
        plain = grouped(self.supplies.order, draw(memory, arena.settings.tasks), 1, update)
        measure, trail = "sampler_entropy" in self.rule.needs, Trail() if self.copies else None
        firsts = [replace(own, measure=measure, trail=trail) for own in plain]
        roots, words = self.roots or budget // 2, len(template.tokenizer)
        trees = [
            Tree(own, budget, roots, words, template.decode, Random(own.own_seed), self._keys)
            for own in firsts
        ]
        growing = [(tree, self._plans(tree)) for tree in trees]
        try:
            # All groups' plans are played together, so that the sampler's batches stay full.
            while planned := [(tree, own) for tree, plans in growing if (own := next(plans, None))]:
                played = iter(self.play([attempt for _, own in planned for attempt in own]))
                for tree, own in planned:
                    tree.grow([next(played) for _ in own])
        finally:
            trails = [own.trail for tree in trees for own in tree.attempts.values() if own.trail]
            run_sync(close_copies(trails, arena.settings.step_timeout))
        self._unforked = 0 if any(e.fork for tree in trees for e in tree.episodes) else self._unforked + 1
        if self._unforked == 5:
            log.warning("source.forks has kept no branch for 5 updates, so the groups are plain ones")
        self._spare = sum(len(tree.discarded) for tree in trees)
        return [episode for tree in trees for episode in self._with_losses(tree)]

    def _plans(self, tree: Tree) -> Plans:
        name = self.rule.name
        try:
            for plans in self.rule(tree):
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
        if WHOLE_GROUP not in self.rule.gives and tree.room:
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
