"""REFUEL's pairs: two samples of one turn, with the difference in the rewards that followed."""

from pydantic import PositiveInt

from saltus.records import Episode
from saltus.rollout.attempts import Fork, branch
from saltus.rollout.played import has_loss, is_rewarded, reward_of, rewarded
from saltus.selection.common import gives, paired, with_steps
from saltus.signals import Means


@gives("pairs", needs=["environment", "replay"])
def resampled(episodes: list[Episode], means: Means, horizon: PositiveInt | None = None) -> list[Episode]:
    """Play each episode again from a random turn, and pair the two versions of that turn.

    The gap is between their rewards at the end, or with `horizon`, at a turn drawn from 1 to that number.
    """
    forks = []
    for episode in rewarded(episodes):
        end = means.draw.randint(1, horizon) if horizon else None
        turns = [turn for turn, step in enumerate(episode.steps[:end]) if has_loss(step)]
        if turns:
            turn = means.draw.choice(turns)
            forks.append(Fork(episode, turn, turns=end and end - turn))
    retries = means.arena.play([branch(means.tasks[fork.parent.task_id], fork, "again") for fork in forks])
    pairs = []
    for fork, retry in zip(forks, retries, strict=True):
        if is_rewarded(retry):
            end = fork.turns and fork.step + fork.turns
            sides = [with_steps(side, side.steps[:end]) for side in (fork.parent, retry)]
            better, worse = sorted(sides, key=reward_of, reverse=True)
            chosen, rejected = (with_steps(e, e.steps[fork.step : fork.step + 1]) for e in (better, worse))
            pairs.append((chosen, rejected, reward_of(better) - reward_of(worse)))
    means.dropped.note("pairs", len(forks) - len(pairs), "pairs whose second rollout broke or has no reward")
    return paired(pairs, means)
