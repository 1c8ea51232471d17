"""What MEMO keeps of its games: openings to replay, and how each position has turned out."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from random import Random

from saltus.records import Episode, as_text
from saltus.rollout import Attempt
from saltus.rollout.attempts import Fork
from saltus.rollout.played import reward_of

SHARPNESS, OPENINGS = 0.6, 100_000


def outcome(game: Episode) -> int:
    """For the side whose reward is paid: 1 for a win, 0 for a draw, -1 for a loss."""
    return 1 if game.success else -1 if reward_of(game) < 0 else 0


@dataclass
class _Opening:
    attempt: Attempt
    seen: int = 0


class Openings:
    """Each start of a game, with its seed. The rarer it has been, the likelier it is to be played again."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], _Opening] = {}

    def add(self, attempt: Attempt, game: Episode) -> None:
        for step in range(1, len(game.steps)):
            key = (game.task_id, game.seed, *(earlier.action for earlier in game.steps[:step]))
            if key not in self._known and not attempt.fork:  # A replay cannot itself be replayed.
                self._known[key] = _Opening(replace(attempt, fork=Fork(game, step)))
            if key in self._known:
                self._known[key].seen += 1
        while len(self._known) > OPENINGS:
            del self._known[next(iter(self._known))]

    def draw(self, draw: Random) -> Attempt | None:
        known = list(self._known.values())
        return draw.choices(known, [one.seen**-SHARPNESS for one in known])[0].attempt if known else None


class Positions:
    def __init__(self) -> None:
        self._views: dict[str, str] = {}
        self._results: dict[str, Counter[tuple[str, int]]] = defaultdict(Counter)

    def add(self, game: Episode) -> None:
        """Results are those of the side that was to move."""
        for step in game.steps[game.parent.step if game.parent else 0 :]:
            self._views.setdefault(key := step.state or as_text(step.observation), as_text(step.observation))
            self._results[key][step.action, -outcome(game) if step.actor else outcome(game)] += 1

    def telling(self, count: int) -> list[str]:
        """Those whose results are most lopsided, by |wins - losses| / n * ln(1 + n), each described."""
        merits = {}
        for key, results in self._results.items():
            if (n := results.total()) >= 2 and any(result > 0 for _, result in results):
                lead = sum(result * times for (_, result), times in results.items())
                merits[key] = abs(lead) / n * math.log1p(n)
        words = {1: "won", 0: "drew", -1: "lost"}
        return [
            "\n".join(
                [self._views[key], *(f"{m}: {words[r]} {n}" for (m, r), n in self._results[key].items())]
            )
            for key in sorted(merits, key=merits.__getitem__, reverse=True)[:count]
        ]
