"""The tasks of a user store: the seven of the LaMP benchmark, or labels, ratings or text from a table."""

from dataclasses import dataclass
from typing import Literal

NEWS = (
    "business, crime, culture & arts, education, entertainment, food & drink, healthy living, parents, "
    "politics, religion, science & technology, sports, style & beauty, travel, women"
)
FILMS = (
    "action, based on a book, classic, comedy, dark comedy, dystopia, fantasy, psychology, romance, sci-fi, "
    "social commentary, thought-provoking, true story, twist ending, violence"
)


@dataclass(frozen=True)
class UserTask:
    kind: Literal["labels", "rating", "text"]
    instruction: str = ""
    input: str = ""
    output: str = ""
    """`input` and `output` name the fields of a history item in LaMP's files."""
    lamp_instruction: str = "(?!)"
    """A pattern for LaMP's instruction in a query. Ours replaces it, so that queries look like history."""
    labels: tuple[str, ...] = ()
    history_instruction: str | None = None
    """The instruction for history items, if they are another task than the queries."""


def _choice(what: str, labels: str, input_field: str, output_field: str, lamp_instruction: str) -> UserTask:
    instruction = f"Give this {what}, out of: {labels}."
    return UserTask(
        "labels", instruction, input_field, output_field, lamp_instruction, tuple(labels.split(", "))
    )


# A file's task is the first one whose fields it has.
TASKS = {
    "LaMP_1": UserTask(
        "labels",
        "",
        "title",
        "citation",
        labels=("[1]", "[2]"),
        history_instruction="Cite a work for this paper.",
    ),
    "LaMP_2N": _choice("article's category", NEWS, "text", "category", r"Which category .*?\] article:"),
    "LaMP_2M": _choice("film's tag", FILMS, "description", "tag", r"Which tag .*?\] description:"),
    "LaMP_3": UserTask(
        "rating", "Give this review's score, from 1 to 5.", "text", "score", r"What is the .*? review:"
    ),
    "LaMP_4": UserTask(
        "text", "Write a headline for this article.", "text", "title", r"Generate a headline .*?:"
    ),
    "LaMP_5": UserTask(
        "text", "Write a title for this abstract.", "abstract", "title", r"Generate a title .*?:"
    ),
    "LaMP_7": UserTask(
        "text", "Put this tweet in your own words.", "", "text", r"Paraphrase the following .*?:"
    ),
    "labels": UserTask("labels"),
    "rating": UserTask("rating"),
    "text": UserTask("text"),
}
