"""The data selection of the method `sdpo`."""

from pydantic import PositiveInt

from saltus.records import Episode
from saltus.rollout.attempts import Fork, branch
from saltus.rollout.played import reward_of, rewarded
from saltus.selection.building import gives, paired, part_of
from saltus.signals import Means, Question
from saltus.signals.for_objectives import numbered, step_numbers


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
