"""The signal `verdict`: a judge grades all the episodes of a group in one prompt."""

import math

from saltus.credit.calling import groups
from saltus.records import Episode
from saltus.signals.judges import Question
from saltus.signals.means import Means
from saltus.signals.transcripts import transcript

GRADES = tuple("0123456789")


def verdict(
    episodes: list[Episode], means: Means, criterion: str = "how well the agent did its task"
) -> list[list[float]]:
    """The judge's grade from 0 to 1 for the episode, given with its whole group in view.

    Each step carries it. `criterion` completes the request "grade each from 0 (worst) to 9 (best) by ...".
    """
    members = groups(episodes)
    forms = []
    for group in members:
        attempts = [f"Attempt {number}\n{transcript(episodes[i])}" for number, i in enumerate(group, start=1)]
        request = (
            f"Compare these attempts at one task, and grade each from 0 (worst) to 9 (best) by {criterion}."
        )
        questions = [Question(f"Grade of attempt {number + 1}", GRADES) for number in range(len(group))]
        forms.append(("\n\n".join([*attempts, request]), questions))
    grades = [math.nan] * len(episodes)
    for group, answers in zip(members, means.judge.fill(forms), strict=True):
        for i, answer in zip(group, answers or [], strict=bool(answers)):
            grades[i] = int(answer[0]) / 9
    return [[grade] * len(episode.steps) for grade, episode in zip(grades, episodes, strict=True)]
