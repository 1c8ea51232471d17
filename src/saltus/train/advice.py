"""Telling the user when an update could teach nothing, and what to try."""

import logging
from collections.abc import Sequence

from saltus.credit import Assignment
from saltus.records import Episode
from saltus.rollout import Tally

log = logging.getLogger("saltus")

TIED_UPDATES = 3


class Adviser:
    """Logs each kind of warning once in a run."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def review(
        self, episodes: Sequence[Episode], result: Tally, credit: Assignment, learned: bool, tied: int
    ) -> None:
        """`tied` is how many updates in a row had no group with differing rewards."""
        notes = list(credit.notes)
        for what, errors in {
            "broke on every try": [episode.error for episode in episodes if episode.broken],
            "crashed on the model's action, and are trained on as failures": [
                episode.error for episode in episodes if episode.ending == "crashed"
            ],
        }.items():
            if errors:
                notes.append(f"{len(errors)} of {len(episodes)} episodes {what}; in the first, {errors[0]}")
        if result.endings["reply_length"] > result.episodes / 2:
            notes.append("most episodes ended with a reply cut off; raise rollout.reply_tokens, or warm up")
        if result.endings["context_length"] > result.episodes / 2:
            notes.append("most episodes ran out of context; shorten agent.history or rollout.reply_tokens")
        if not learned:
            notes.append("an update had no token to train on: each was forced, or its episode left out")
        for note in notes:
            # Once for each kind: metrics.jsonl has the counts of every update.
            if (
                kind := "".join(filter(str.isalpha, note.partition("; in the first")[0]))
            ) not in self._warned:
                self._warned.add(kind)
                log.warning("%s", note)
        if tied == TIED_UPDATES or (tied and tied % (10 * TIED_UPDATES) == 0):
            log.warning(
                "for %d updates no group had differing rewards, so there is nothing to compare. %s",
                tied,
                _remedy(result),
            )


def is_tied(episodes: Sequence[Episode], credit: Assignment) -> bool:
    """Say whether no group has differing rewards. Groups of one are compared across the batch instead."""
    if credit.metrics.get("single_groups") == 1:
        return len({episode.reward for episode in episodes} - {None}) == 1
    return credit.metrics.get("tied_groups") == 1


def _remedy(result: Tally) -> str:
    if result.success is None:
        return "Check that the rewards can tell the replies apart, or raise rollout.group_size."
    if result.success > 0.9:
        return "Nearly every episode succeeds: try harder tasks, or stop here."
    if result.success == 0:
        return "No episode succeeds: try warmup.updates, easier tasks, or a larger rollout.group_size."
    return "Each task always ends alike: raise rollout.temperature or objective.entropy.weight."
