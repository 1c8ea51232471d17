"""What is asked for: one of LaMP's seven tasks, or labels, ratings or text from a plain table."""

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
class Task:
    kind: Literal["labels", "rating", "text"]
    instruction: str = ""
    input: str = ""
    output: str = ""
    """The fields of a history item in LaMP's files."""
    opening: str = "(?!)"
    """Matches LaMP's own instruction in a query. Ours replaces it, so that queries read as history does."""
    labels: tuple[str, ...] = ()
    past: str | None = None
    """The instruction for history, where that is another task than the queries'."""


# A file is taken for the first whose fields it has.
TASKS = {
    "LaMP_1": Task(
        "labels", "", "title", "citation", labels=("[1]", "[2]"), past="Cite a work for this paper."
    ),
    "LaMP_2N": Task(
        "labels",
        f"Give this article's category, out of: {NEWS}.",
        *("text", "category", r"Which category .*?\] article:", tuple(NEWS.split(", "))),
    ),
    "LaMP_2M": Task(
        "labels",
        f"Give this film's tag, out of: {FILMS}.",
        *("description", "tag", r"Which tag .*?\] description:", tuple(FILMS.split(", "))),
    ),
    "LaMP_3": Task(
        "rating", "Give this review's score, from 1 to 5.", "text", "score", r"What is the .*? review:"
    ),
    "LaMP_4": Task(
        "text", "Write a headline for this article.", "text", "title", r"Generate a headline .*?:"
    ),
    "LaMP_5": Task("text", "Write a title for this abstract.", "abstract", "title", r"Generate a title .*?:"),
    "LaMP_7": Task("text", "Put this tweet in your own words.", "", "text", r"Paraphrase the following .*?:"),
    "labels": Task("labels"),
    "rating": Task("rating"),
    "text": Task("text"),
}
