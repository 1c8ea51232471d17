"""What to tell the user about a batch and its credit."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from saltus.credit import steps
from saltus.credit.calling import groups
from saltus.credit.contract import Credit, Ints
from saltus.credit.pooling import tied
from saltus.errors import MissingInput
from saltus.records import Content, Episode, Step, as_text

# A place on a grid is reached by four moves. An answer to more actions than that, given in several
# different states, is hardly a place.
STOCK_ACTIONS, STOCK_STATES = 5, 3


def why_excluded(
    episode: Episode, signals: Sequence[str] = (), method: str = "", needs_reward: bool = True
) -> str | None:
    if episode.broken:
        causes = {"timeout": "timed out", "unscored": "could not be scored"}
        return causes.get(episode.ending or "", "ended in an error")
    if episode.reward is not None or (episode.steps and not needs_reward):
        # A reply that was cut off, or crashed, got no answer from the environment, and none of its signals.
        asked = episode.steps[:-1] if episode.ending in ("reply_length", "crashed") else episode.steps
        for name in signals:
            # A step without a call has no token to carry a signal that goes by token.
            by_token = any(name in call.signals for step in asked for call in step.calls)
            if not all(_readable(s, name, method) for s in asked if s.calls or not by_token) or math.isnan(
                episode.steps[-1].signals.get(name, 0)
            ):
                return f"had an unreadable {name.partition('.')[0]}"
        return None
    if not episode.steps:
        return "had no steps"
    if any(step.reward is None for step in episode.steps):
        return "had a step with no reward (write 0 where nothing was paid)"
    return "had a reward that is not finite"


def _readable(step: Step, name: str, method: str) -> bool:
    if name in step.signals:
        return math.isfinite(step.signals[name])
    if step.calls and all(name in call.signals for call in step.calls):
        return all(math.isfinite(value) for call in step.calls for value in call.signals[name])
    raise MissingInput(
        f"{method} needs the signal {name!r} on every step; docs/signals.md says where each comes from"
    )


def measure(episodes: Sequence[Episode], credits: Sequence[Credit]) -> dict[str, float]:
    """Metrics of the episodes that were credited."""
    if not episodes:
        return {"groups": 0, "tied_groups": 1.0, "single_groups": 0.0}
    members = groups(episodes)
    sizes = np.array([len(group) for group in members])
    group_of = np.empty(len(episodes), dtype=np.intp)
    group_of[[at for group in members for at in group]] = np.arange(len(members)).repeat(sizes)
    rewards, magnitudes = steps.totals(episodes)
    metrics = {
        "groups": len(members),
        "tied_groups": len(np.unique(group_of[tied(rewards, group_of, magnitudes)])) / len(members),
        "single_groups": float(np.mean(sizes == 1)),
    }
    total = sum(len(episode.steps) for episode in episodes)
    if matches := {at: own.matches for at, own in enumerate(credits) if own.matches is not None}:
        owners = group_of[list(matches)].repeat([len(ids) for ids in matches.values()])
        metrics["merged"] = _count_shared(np.concatenate(list(matches.values())), owners) / total
    if based := [own for own in credits if own.base is not None]:
        after = np.concatenate([own.advantages for own in based])
        before = np.concatenate([own.base for own in based if own.base is not None])
        metrics["changed"] = int(np.sum(~np.isclose(after, before, rtol=1e-9, atol=1e-12))) / total
    return metrics


def _count_shared(ids: Ints, owners: Ints) -> int:
    """How many steps have an id that another step of the same group has too."""
    dense = np.unique(ids, return_inverse=True)[1]
    counts = np.unique(owners * len(ids) + dense, return_counts=True)[1]
    return int(counts[counts > 1].sum())


def notes(episodes: Sequence[Episode], causes: Counter[str], metrics: dict[str, float]) -> Iterator[str]:
    """Warnings, given the episodes that were credited and the causes for which others were not."""
    if causes:
        reasons = ", ".join(f"{count} {cause}" for cause, count in causes.items())
        yield f"left out {causes.total()} of {causes.total() + len(episodes)} episodes: {reasons}"
    if metrics.get("single_groups") == 1:
        yield (
            "every group has one member, so no episode can be compared with another; "
            "give several attempts at a task the same task_id"
        )
    if metrics.get("merged") and (message := _stock_message(episodes)) is not None:
        yield (
            f"the observation {message[:60]!r} answers many actions in many states, yet is matched as one "
            "state; give steps a state key, or mark the actions that it answers as not valid"
        )


def missing_ends(episodes: Sequence[Episode], method: str) -> Iterator[str]:
    """For a method that goes by where the last step led."""
    if count := sum(e.final_observation is None and e.final_state is None for e in episodes):
        yield (
            f"{count} of {len(episodes)} episodes lack a final_observation, "
            f"so {method} cannot match where their last steps led"
        )


def missing_role(episodes: Sequence[Episode], role: str, setting: str) -> Iterator[str]:
    """It is no error, since a policy may not yet have learned to call on that role."""
    played = {call.role for episode in episodes for step in episode.steps for call in step.calls}
    if episodes and role not in played:
        yield (
            f"no call has the role {role!r}, which the setting {setting} names; if it is misspelt, choose "
            f"from those of this batch: {', '.join(sorted(played)) or 'none':.200}"
        )


def _stock_message(episodes: Sequence[Episode]) -> str | None:
    def arrivals() -> Iterator[tuple[Content, str, Content]]:
        for episode in episodes:
            for step, then in pairwise(episode.steps):
                if step.valid and then.state is None and then.observation:  # Some tools answer nothing.
                    yield step.observation, step.action, then.observation

    # A stock message is a frequent one, and looking at those alone keeps this cheap.
    frequent = dict(Counter(seen for _, _, seen in arrivals()).most_common(20))
    origins: dict[Content, set[Content]] = defaultdict(set)
    actions: dict[Content, set[str]] = defaultdict(set)
    for origin, action, seen in arrivals():
        if seen in frequent and origin != seen:
            origins[seen].add(origin)
            actions[seen].add(action)
    for seen in frequent:
        if len(actions[seen]) >= STOCK_ACTIONS and len(origins[seen]) >= STOCK_STATES:
            return as_text(seen)
    return None
