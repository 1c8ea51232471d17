"""SDPO's preference pairs: equally long segments that start at an episode's faulty turn."""

from pydantic import PositiveInt

from saltus.records import Episode
from saltus.rollout.attempts import Fork, branch
from saltus.rollout.played import reward_of, rewarded
from saltus.selection.common import gives, paired, with_steps
from saltus.signals import Means, Question
from saltus.signals.transcripts import numbered_steps, step_numbers


@gives("pairs", needs=["environment", "replay"])
def segments(
    episodes: list[Episode], means: Means, below: float = 1.0, tries: PositiveInt = 5
) -> list[Episode]:
    """Retry each episode whose reward is under `below`, `tries` times, from the turn that a judge faults.

    If the best try does better, its key segment is paired with as many turns of the original.
    """
    poor = [episode for episode in rewarded(episodes) if reward_of(episode) < below]
    improved = _best_retries(_faulty_turns(poor, means), means, tries)
    forms = [
        (
            f"{numbered_steps(best)}\nFrom step {fork.step + 1} on, this did better than another try.",
            [Question("Last step that made the difference", step_numbers(best)[fork.step :])],
        )
        for fork, best in improved
    ]
    pairs = []
    for (fork, best), answers in zip(improved, means.verdicts(forms), strict=True):
        if answers:
            segment = slice(fork.step, min(int(answers[0][0]), len(fork.parent.steps)))
            chosen, rejected = (with_steps(side, side.steps[segment]) for side in (best, fork.parent))
            pairs.append((chosen, rejected, reward_of(best) - reward_of(fork.parent)))
    return paired(pairs, means)


def _faulty_turns(episodes: list[Episode], means: Means) -> list[Fork]:
    forms = [
        (f"{numbered_steps(episode)}\nThis went badly.", [Question("Faulty step", step_numbers(episode))])
        for episode in episodes
    ]
    verdicts = zip(episodes, means.verdicts(forms), strict=True)
    return [Fork(episode, int(answers[0][0]) - 1) for episode, answers in verdicts if answers]


def _best_retries(forks: list[Fork], means: Means, tries: int) -> list[tuple[Fork, Episode]]:
    """Return each fork with its best retry, if that has a higher reward than the original."""
    attempts = [branch(means.tasks[fork.parent.task_id], fork, n) for fork in forks for n in range(tries)]
    retries, improved = means.arena.play(attempts), []
    for i, fork in enumerate(forks):
        best = max(rewarded(retries[i * tries : (i + 1) * tries]), key=reward_of, default=fork.parent)
        if reward_of(best) > reward_of(fork.parent) and len(best.steps) > fork.step:
            improved.append((fork, best))
    return improved
