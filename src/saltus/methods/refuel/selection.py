"""The data selection of the method `refuel`."""

from pydantic import PositiveInt

from saltus.records import Episode
from saltus.rollout.attempts import Fork, branch
from saltus.rollout.played import decided, is_sound, reward_of, rewarded
from saltus.selection.building import gives, paired, part_of
from saltus.signals import Means


@gives("pairs", needs=["environment", "replay"])
def resampled(episodes: list[Episode], means: Means, horizon: PositiveInt | None = None) -> list[Episode]:
    """REFUEL: a turn against another try at it, with the gap between the rewards that followed.

    Both are scored at their end, or at a turn drawn from 1 to `horizon`.
    """
    forks = []
    for episode in rewarded(episodes):
        end = means.draw.randint(1, horizon) if horizon else None
        if own_turns := [at for at, step in enumerate(episode.steps[:end]) if decided(step)]:
            step = means.draw.choice(own_turns)
            forks.append(Fork(episode, step, turns=end and end - step))
    tries = means.arena.play([branch(means.tasks[fork.parent.task_id], fork, "again") for fork in forks])
    pairs = []
    for fork, other in zip(forks, tries, strict=True):
        if is_sound(other):
            sides = [
                part_of(own, own.steps[: fork.turns and fork.step + fork.turns])
                for own in (fork.parent, other)
            ]
            better, worse = sorted(sides, key=reward_of, reverse=True)
            chosen, rejected = (part_of(own, own.steps[fork.step : fork.step + 1]) for own in (better, worse))
            pairs.append((chosen, rejected, reward_of(better) - reward_of(worse)))
    means.dropped.note("pairs", len(forks) - len(pairs), "pairs whose second try broke or has no reward")
    return paired(pairs, means)
