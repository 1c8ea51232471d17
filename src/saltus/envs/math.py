"""Questions with one short answer, from the user's file."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from saltus.envs.contract import Observation, Outcome, Split
from saltus.envs.taskfiles import read_tasks
from saltus.logs.datafiles import text_field
from saltus.records import Task

NUMBER = (
    r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d)(?<![\w.]))(?:\.\d+)?(?:e[-+]?\d\d?)?(?:/\d+)?"
)
# Words may stand around a number, but no more mathematics, and no second guess.
STATED = re.compile(
    rf"[a-z\s:'(]*?({NUMBER})(?=\s*$|[.,;!)](?!\d)|\s*%|\s+\([a-z]|[a-z]{{2}}|\s+(?!(?:or|pi|x)\b)[a-z])"
)
MARK = re.compile(r"\\boxed\s*\{|####(?![ \t]*[a-z*].*\n\s*\S)|\banswer\**(?: is\b:?|\s*[:=])", re.IGNORECASE)
PLAINER = (
    (r"\\(?:text\w*|math\w+|mbox)\{([^{}]*)\}", r" \1"),
    (r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2"),
    (r"\\[dt]frac", r"\\frac"),
    (r"\{,\}", ","),
    (r"\\%", "%"),
    ("\N{MINUS SIGN}", "-"),
    (r"\\(?:left|right|[,;!()\[\] ])|\\?[$€£°]|\^\{?\\circ\}?|\*\*|`", ""),
)


class Math:
    """A right final answer pays 1. With more than one of `attempts`, a wrong one may be tried again."""

    version = "1"
    idle_action = ""
    instructions = "Solve the problem. End with a line like: #### 42"

    def __init__(self, file: Path, test_file: Path | None = None, attempts: PositiveInt = 1) -> None:
        self.file, self.test_file, self.attempts = file, test_file, attempts

    def tasks(self, split: Split) -> list[Task]:
        return read_tasks(self.file, self.test_file, split, _read)

    def reset(self, task: Task, seed: int) -> Observation:
        self.task = task.data
        self.tried: list[str] = []
        return Observation(self.task["question"], state="[]")

    def details(self) -> dict[str, Any]:
        return {"answer": self.task["answer"]}

    def step(self, action: str) -> Outcome:
        expected = _meaning(self.task["answer"])
        given = final_answer(action, numeric=isinstance(expected, Fraction))
        self.tried.append(str(given))
        if given == expected:
            return Outcome(Observation("Right.", state="right"), 1.0, terminated=True, success=True)
        over = len(self.tried) >= self.attempts
        text = ("I see no final answer." if given is None else "Wrong.") + ("" if over else " Try again.")
        seen = Observation(text, state=str(sorted(self.tried)))
        return Outcome(seen, terminated=over, success=False, valid=given is not None)

    def expert(self) -> str:
        return self.task["solution"]


def final_answer(reply: str, numeric: bool) -> Fraction | str | None:
    """The last answer that is marked as one. Failing that, the last number, or else the last line."""
    marked = [span for span in _marked(reply) if re.search(r"\d" if numeric else r"\S", span)]
    if not numeric:
        return _meaning((marked or reply.strip().splitlines() or [""])[-1]) or None
    if not marked:
        numbers = re.findall(NUMBER, _plain(reply))
        return _meaning(numbers[-1]) if numbers else None
    stated = STATED.match(_plain(marked[-1]).rpartition("=")[2])
    return _meaning(stated[1] if stated else marked[-1])


def _marked(reply: str) -> Iterator[str]:
    opened, closing = [], {}  # In one pass, since a model that is stuck may open thousands of boxes.
    for brace in re.finditer("[{}]", reply):
        if brace[0] == "{":
            opened.append(brace.end())
        elif opened:
            closing[opened.pop()] = brace.start()
    for mark in MARK.finditer(reply):
        if not mark[0].endswith("{"):
            yield reply[mark.end() :].lstrip("* \t\r\n").partition("\n")[0]
        elif mark.end() in closing:
            yield reply[mark.end() : closing[mark.end()]]


def _plain(text: str) -> str:
    for pattern, replacement in PLAINER:
        text = re.sub(pattern, replacement, text)
    return text.lower().strip().rstrip(".")


def _meaning(answer: str) -> Fraction | str:
    """An exact number, or else the text without its dress."""
    text = _plain(answer)
    if re.fullmatch(NUMBER, number := text.removesuffix("%")):
        with suppress(ValueError, ZeroDivisionError):
            return Fraction(number.replace(",", ""))
    return "".join(text.split())


def _read(row: Mapping[str, Any]) -> dict[str, str]:
    question, solution = text_field(row, "question", "problem"), text_field(row, "answer").strip()
    answer = [solution, *_marked(solution)][-1].strip()
    if not question.strip() or _meaning(answer) == "":
        raise ValueError("its question or its answer is empty")
    if "\n" in answer:
        raise ValueError("its answer has several lines; end it with a line like '#### 42'")
    worked = re.sub(r"<<[^<>]*=[^<>]*>>", "", solution)  # GSM8K's notes for a calculator.
    return {
        "question": question,
        "answer": answer,
        "solution": f"#### {answer}" if answer == solution else worked,
    }
