"""Pairs that share a past: an episode, and another try from one of its turns."""

from pydantic import PositiveInt

from saltus.records import Episode
from saltus.rollout.attempts import Fork, branch
from saltus.rollout.played import decided, is_sound, reward_of, rewarded
from saltus.selection.building import gives, paired, part_of
from saltus.signals import Means, Question
from saltus.signals.for_objectives import numbered, step_numbers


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


@gives("pairs", needs=["environment", "replay"])
def segments(
    episodes: list[Episode], means: Means, below: float = 1.0, tries: PositiveInt = 5
) -> list[Episode]:
    """SDPO: from a poor episode's faulty turn, the key turns of a better try against as many of its own."""
    poor = [episode for episode in rewarded(episodes) if reward_of(episode) < below]
    forms = [
        (f"{numbered(own)}\nThis went badly.", [Question("Faulty step", step_numbers(own))]) for own in poor
    ]
    faults = zip(poor, means.verdicts(forms), strict=True)
    forks = [Fork(episode, int(answers[0][0]) - 1) for episode, answers in faults if answers]
    played = means.arena.play(
        [branch(means.tasks[f.parent.task_id], f, n) for f in forks for n in range(tries)]
    )
    better = []
    for at, fork in enumerate(forks):
        whole = rewarded(played[at * tries : (at + 1) * tries])
        best = max(whole, key=reward_of, default=fork.parent)
        if reward_of(best) > reward_of(fork.parent) and len(best.steps) > fork.step:
            better.append((fork, best))
    forms = [
        (
            f"{numbered(best)}\nFrom step {fork.step + 1} on, this did better than another try.",
            [Question("Last step that made the difference", step_numbers(best)[fork.step :])],
        )
        for fork, best in better
    ]
    pairs = []
    for (fork, best), answers in zip(better, means.verdicts(forms), strict=True):
        if answers:
            key = slice(fork.step, min(int(answers[0][0]), len(fork.parent.steps)))
            gap = reward_of(best) - reward_of(fork.parent)
            pairs.append((part_of(best, best.steps[key]), part_of(fork.parent, fork.parent.steps[key]), gap))
    return paired(pairs, means)
