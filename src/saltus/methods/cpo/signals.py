"""The step signal of the method `cpo`."""

import math

from saltus.credit.calling import groups
from saltus.records import Episode
from saltus.signals.annotations import transcript
from saltus.signals.judges import Question
from saltus.signals.stage import Means

GRADES = tuple("0123456789")


def verdict(
    episodes: list[Episode], means: Means, criterion: str = "how well the agent did its task"
) -> list[list[float]]:
    """A grade from 0 to 1 for the episode, given with its whole group in view. Each step carries it."""
    members = groups(episodes)
    forms = []
    for group in members:
        shown = [f"Attempt {number}\n{transcript(episodes[at])}" for number, at in enumerate(group, start=1)]
        request = (
            f"Compare these attempts at one task, and grade each from 0 (worst) to 9 (best) by {criterion}."
        )
        questions = [Question(f"Grade of attempt {number + 1}", GRADES) for number in range(len(group))]
        forms.append(("\n\n".join([*shown, request]), questions))
    grades = [math.nan] * len(episodes)
    for group, answers in zip(members, means.judge.fill(forms), strict=True):
        for at, picked in zip(group, answers or [], strict=bool(answers)):
            grades[at] = int(picked[0]) / 9
    return [[grade] * len(episode.steps) for grade, episode in zip(grades, episodes, strict=True)]
