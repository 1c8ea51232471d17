"""Has a judge label the mistakes in whole episodes, for `saltus diagnose`."""

from collections.abc import Sequence

from saltus.errors import SaltusError
from saltus.records import Episode
from saltus.report.diagnosis import Labeller
from saltus.signals.judges import NONE, Judge, Question
from saltus.signals.transcripts import transcript

LABELS = (
    "misunderstood the request",
    "broke a rule",
    "used a wrong tool or argument",
    "made something up",
    "gave up early",
)


def labeller(judge: Judge, labels: Sequence[str] = LABELS) -> Labeller:
    """Return a function that asks the judge which of the labels apply to each episode."""
    for label in labels:
        if set(label) & set(",\n*`") or label.strip(" .").lower() in ("", NONE):
            raise SaltusError(f"the label {label!r} could not be parsed out of a judge's answer; reword it")
    questions = [Question("The agent", [label.strip(" .") for label in labels], many=True)]

    def label_episodes(episodes: list[Episode]) -> list[list[str] | None]:
        forms = [
            (f"{transcript(episode)}\n\nSay what the agent did wrong, if anything.", questions)
            for episode in episodes
        ]
        return [None if answers is None else answers[0] for answers in judge.fill(forms)]

    return label_episodes
