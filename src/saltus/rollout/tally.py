"""What a batch of episodes comes to."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, get_args

from saltus.caveats import Caveats
from saltus.records import BROKEN, Ending, Episode, Step


@dataclass(frozen=True)
class Tally:
    """Every episode counts in each rate. One that broke is no success, so the rates are then lower bounds."""

    success: float
    episodes: int
    interval: tuple[float, float]
    """Wilson's 95% interval for `success`. Repeated attempts at one task count as one.

    Its upper end takes the broken episodes for successes.
    """
    reward: float | None
    steps: float
    invalid: float
    """The share of steps whose action was not valid."""
    endings: dict[str, int]
    signals: dict[str, float] = field(default_factory=dict)
    """The mean of each, over the steps that have it."""
    pass_k: list[float] = field(default_factory=list)
    """For k from 1: the chance that k attempts at a task all succeed."""
    by: dict[str, dict[str, Any]] = field(default_factory=dict)
    """`success` and `episodes` for each kind of task, under names like `split=unseen`."""
    doing_nothing: float | None = None
    """The success of the environment's `idle_action`."""
    calls: float = 0.0
    tokens: float = 0.0
    """The model's replies in an episode, and the tokens in them, on average."""
    scenarios: float | None = None
    """Where tasks have a scenario: the share of those with every task solved."""
    skills: dict[str, float | None] = field(default_factory=dict)
    """What an agent that has skills did with them."""
    seen_in_training: int | None = None
    """For a trained agent: how many episodes open with the same prompt as one that it was trained on."""
    only_seeds: bool = False
    """Whether the environment lists no tasks, so that these are the training games under other seeds."""

    @property
    def broken(self) -> int:
        """How many episodes the machinery broke on every try."""
        return sum(self.endings.get(why, 0) for why in BROKEN)

    @property
    def is_held_out(self) -> bool:
        return self.seen_in_training == 0 and not self.only_seeds

    @property
    def caveats(self) -> list[str]:
        """What must be said wherever `success` is."""
        return Caveats(self.episodes, self.endings, self.seen_in_training, self.only_seeds).lines()

    def metrics(self) -> dict[str, float | None]:
        rates = {"success": self.success, "reward": self.reward, "steps": self.steps, "invalid": self.invalid}
        return {
            "episodes": self.episodes,
            **rates,
            "tokens": self.tokens,
            **{f"skill_{name}": value for name, value in self.skills.items()},
            **{f"ended_{why}": count for why, count in self.endings.items()},
            **{f"signal_{name}": mean for name, mean in self.signals.items()},
        }

    def __str__(self) -> str:
        low, high = self.interval
        said = [f"{self.success:.1%} of {self.episodes} episodes (95% interval {low:.0%} to {high:.0%})"]
        if len(self.pass_k) > 1:
            said.append(f"pass^{len(self.pass_k)} {self.pass_k[-1]:.1%}")
        if "token_loss" in self.signals:
            said.append(f"loss {self.signals['token_loss']:.3f} a token")
        if self.scenarios is not None:
            said.append(f"whole scenarios {self.scenarios:.1%}")
        if self.doing_nothing is not None:
            said.append(f"doing nothing gets {self.doing_nothing:.1%}")
        if short := self.endings.get("context_length"):
            said.append(f"{short} ran out of context")
        return "; ".join([*said, *self.caveats])


def tally(episodes: Sequence[Episode], attempts: int = 1, by: Sequence[str] = (), tasks: int = 0) -> Tally:
    """Each task has had `attempts`, and `by` are keys of the metadata. Means are over unbroken episodes.

    Give the number of `tasks` if they have had different numbers of attempts, as those of a log may.
    """
    tries = tasks or len(episodes) / attempts
    played = [episode for episode in episodes if not episode.broken]
    rewards = [reward for episode in played if (reward := episode.reward) is not None]
    steps = [step for episode in played for step in episode.steps]
    success, count = fmean(map(_won, episodes)), max(1, len(played))
    at_most = fmean(_won(episode) or episode.broken for episode in episodes)
    signals = defaultdict(list)
    for name, value in (pair for step in steps for pair in step.signals.items() if math.isfinite(pair[1])):
        signals[name].append(value)
    return Tally(
        success=success,
        episodes=len(episodes),
        interval=(_wilson(success, tries)[0], _wilson(at_most, tries)[1]),
        reward=fmean(rewards) if rewards else None,
        steps=len(steps) / count,
        invalid=sum(not step.valid for step in steps) / max(1, len(steps)),
        endings={
            ending: sum(episode.ending == ending for episode in episodes) for ending in get_args(Ending)
        },
        signals={name: fmean(values) for name, values in signals.items()},
        pass_k=_pass_k(wins_by(episodes, lambda e: [e.task_id]).values()) if attempts > 1 else [],
        by={
            kind: {"success": fmean(wins), "episodes": len(wins)}
            for kind, wins in sorted(wins_by(episodes, lambda episode: _kinds(episode, by)).items())
        },
        calls=sum(len(step.calls) or step.signals.get("calls", 0) for step in steps) / count,
        tokens=sum(map(_tokens, steps)) / count,
        scenarios=_whole_scenarios(episodes),
        skills=_skill_use(played),
    )


def _won(episode: Episode) -> bool:
    return bool(episode.success) and not episode.broken


def _tokens(step: Step) -> float:
    return sum(len(call.reply) for call in step.calls) or step.signals.get("tokens", 0)


def _whole_scenarios(episodes: Sequence[Episode]) -> float | None:
    """Each pass over a scenario counts apart."""
    passes, tried = defaultdict(list), Counter[str]()
    for episode in episodes:
        if "scenario" in episode.metadata:
            passes[str(episode.metadata["scenario"]), tried[episode.task_id]].append(episode)
            tried[episode.task_id] += 1
    whole = [all(map(_won, own)) for own in passes.values()]
    return fmean(whole) if whole else None


def _skill_use(episodes: Sequence[Episode]) -> dict[str, float | None]:
    notes = [
        (e, own) for e in episodes if isinstance(own := e.metadata.get("skills"), dict) and "used" in own
    ]
    if not notes:
        return {}
    had = [bool(own["used"]) for _, own in notes if own["offered"]]
    won = [bool(episode.success) for episode, own in notes if own["used"]]
    return {
        "usage": fmean(had) if had else None,
        "success": fmean(won) if won else None,
        "library": max(own["library"] for _, own in notes),
        "used": len({(str(e.metadata.get("scenario")), name) for e, own in notes for name in own["used"]}),
    }


def wins_by(episodes: Iterable[Episode], labels: Callable[[Episode], Iterable[str]]) -> dict[str, list[bool]]:
    wins = defaultdict(list)
    for episode in episodes:
        for label in labels(episode):
            wins[label].append(_won(episode))
    return wins


def _kinds(episode: Episode, keys: Sequence[str]) -> set[str]:
    """Each key alone, and all of them together."""
    each = [f"{key}={episode.metadata.get(key)}" for key in keys]
    return {*each, " ".join(each)} - {""}


def _pass_k(tasks: Iterable[list[bool]]) -> list[float]:
    """A task with fewer than k attempts has no say in pass^k."""
    counts = [(sum(wins), len(wins)) for wins in tasks]
    return [
        fmean(math.comb(won, k) / math.comb(tried, k) for won, tried in counts if tried >= k)
        for k in range(1, max(tried for _, tried in counts) + 1)
    ]


def _wilson(rate: float, count: float, z: float = 1.96) -> tuple[float, float]:
    middle = rate + z**2 / (2 * count)
    spread = z * math.sqrt(rate * (1 - rate) / count + z**2 / (4 * count**2))
    scale = 1 + z**2 / count
    return max(0.0, (middle - spread) / scale), min(1.0, (middle + spread) / scale)
