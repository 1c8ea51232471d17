"""Checks of an environment from its episodes: errors, state keys, rewards, speed and difficulty."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, median
from typing import Literal

from saltus.envs import Observation
from saltus.records import Episode

SLOW_STEP, SLOW_INSTANT_STEP = 0.5, 0.05
LARGE_REWARD = 1000
FEW_GROUPS = 0.25


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "advice", "fault"]
    check: str
    message: str


def fault(check: str, message: str) -> Finding:
    return Finding("fault", check, message)


def advise(check: str, message: str) -> Finding:
    return Finding("advice", check, message)


@dataclass
class Observed:
    """The episodes that a check played, and what it noted on the way."""

    random: list[Episode] = field(default_factory=list)
    malformed: list[Episode] = field(default_factory=list)
    expert: list[Episode] = field(default_factory=list)
    seen: list[tuple[str, Observation]] = field(default_factory=list)
    """Each observation that was acted on, with its task."""
    seconds: list[float] = field(default_factory=list)
    has_expert: bool = False
    instant: bool = False
    side_effects: bool = False
    free_text: bool = False

    @property
    def episodes(self) -> list[Episode]:
        return [*self.random, *self.expert, *self.malformed]


def review(record: Observed) -> list[Finding]:
    if not any(episode.steps and not episode.broken for episode in record.random):
        return [_errors(record)]
    return [check(record) for check in (_errors, _keys, _rewards, _speed, _difficulty)]


def _errors(record: Observed) -> Finding:
    failed = [e for e in record.episodes if e.broken and e.ending != "unscored"]
    if not failed:
        return Finding(
            "ok", "errors", f"none in {len(record.episodes)} episodes, some with malformed actions"
        )
    if legal := [episode for episode in failed if episode.id != "rubbish"]:
        return fault("errors", f"{len(legal)} episodes broke off; in the first, {legal[0].error}")
    remedy = f"on an action that is not legal, {failed[0].error}; return Outcome(valid=False) instead"
    return (
        fault("errors", remedy) if record.free_text else advise("errors", f"{remedy}, or always use choices")
    )


def _keys(record: Observed) -> Finding:
    views: dict[tuple[str, str], set[tuple[object, frozenset[str]]]] = defaultdict(set)
    for task, seen in record.seen:
        if seen.state is not None:
            views[task, seen.state].add((seen.content, frozenset(seen.choices or ())))
    if views and any(seen.state is None for _, seen in record.seen):
        return fault("state", "some observations have a key and some have none")
    if len(views) == len({task for task, _ in views}) and _state_changes(record) and views:
        return fault("state", "the key never changes, so every step of a task would match every other")
    for (_, key), shown in views.items():
        if len({choices for _, choices in shown}) > 1:
            return fault("state", f"the key {key!r:.60} stands for situations with different choices")

    routes: dict[object, set[tuple[str, ...]]] = defaultdict(set)
    for episode in record.episodes:
        for t, step in enumerate(episode.steps):
            route = tuple(earlier.action for earlier in episode.steps[:t])
            routes[episode.task_id, step.observation if step.state is None else step.state].add(route)
    what = "keys" if views else "observations (there are no keys)"
    merged = fmean(len(routes_here) > 1 for routes_here in routes.values())
    if not merged and any(len(episode.steps) > 1 for episode in record.random):
        return advise(
            "state",
            f"{what} never match after different actions, so step credit has little to compare; "
            "give a key that leaves out counters, clocks and history",
        )
    return Finding("ok", "state", f"{merged:.0%} of distinct {what} were reached in more than one way")


def _state_changes(record: Observed) -> bool:
    """Whether valid actions led to several different views within one episode."""
    for steps in (episode.steps for episode in record.episodes):
        if any(before.valid and now.observation != steps[0].observation for before, now in pairwise(steps)):
            return True
    return False


def _rewards(record: Observed) -> Finding:
    played = [episode for episode in record.episodes if not episode.broken]
    rewards = [step.reward for episode in played for step in episode.steps]
    if not_finite := [reward for reward in rewards if reward is not None and not math.isfinite(reward)]:
        return fault("rewards", f"{len(not_finite)} are not finite numbers, such as {not_finite[0]}")
    totals = [(episode, episode.reward) for episode in played if episode.reward is not None]
    if len(totals) < len(played):
        missing = (
            f"{len(played) - len(totals)} of {len(played)} episodes have a reward of None, and cannot train"
        )
        return (advise if totals else fault)("rewards", f"{missing}; give 0 for a step that earns nothing")
    for episode, total in totals:
        if episode.success and any(
            e.task_id == episode.task_id and not e.success and other > total for e, other in totals
        ):
            return advise("rewards", f"in task {episode.task_id!r} a failure earned more than a success")
    if any(not step.valid and (step.reward or 0) > 0 for episode in played for step in episode.steps):
        return advise("rewards", "an invalid action was rewarded, which a policy can exploit")
    low, high = min(reward for _, reward in totals), max(reward for _, reward in totals)
    if max(-low, high) > LARGE_REWARD:
        return advise(
            "rewards", f"they reach {max(-low, high):g}, which drowns the penalties and other terms"
        )
    if low == high and any(episode.success for episode in played):
        return fault(
            "rewards",
            f"every episode earned {low:g}, even with malformed actions, so there is nothing to learn",
        )
    return Finding("ok", "rewards", f"episodes earned from {low:g} to {high:g}")


def _speed(record: Observed) -> Finding:
    typical = median(record.seconds)
    took = f"a step takes {1000 * typical:.3g} ms"
    if record.instant and typical > SLOW_INSTANT_STEP:
        return advise("speed", f"{took}, and with instant = True all other episodes wait for it")
    if typical > SLOW_STEP:
        return advise("speed", f"{took}; if it waits, raise rollout.concurrency, and if it computes, cache")
    return Finding("ok", "speed", took)


def _difficulty(record: Observed) -> Finding:
    if lost := [episode for episode in record.expert if not (episode.success or episode.broken)]:
        return advise("difficulty", f"the expert lost {len(lost)} of {len(record.expert)} tasks")
    if record.free_text:
        return advise(
            "difficulty", "random play needs choices; use `saltus eval` to see if your model ever wins"
        )
    played = [episode for episode in record.random if not episode.broken]
    rewards = defaultdict(set)
    for episode in played:
        rewards[episode.task_id].add(episode.reward)
    differing = fmean(len(distinct) > 1 for distinct in rewards.values())
    broken = len(record.random) - len(played)
    lost_count = f"{broken} broke or were unscored, " if broken else ""
    summary = (
        f"random play won {sum(bool(e.success) for e in played)} of {len(record.random)} episodes, "
        f"{lost_count}and {differing:.0%} of groups had differing rewards"
    )
    if differing < FEW_GROUPS:
        return advise(
            "difficulty", f"{summary}, too few to learn from; warm up on an expert, or ease the tasks"
        )
    return Finding("ok", "difficulty", summary)
