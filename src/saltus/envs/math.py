"""Questions with one short answer, from the user's file."""

import re
from collections.abc import Mapping
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from saltus.envs.algebra import equivalent
from saltus.envs.contract import Observation, Outcome, Split
from saltus.envs.final_answers import LONGEST, SCALES, Answer, final_answer, marked, plain, read_answer
from saltus.envs.taskfiles import QUESTIONS, SplitBy, read_tasks
from saltus.logs.datafiles import text_field
from saltus.records import Task

QUESTION = (*QUESTIONS, "prompt")
ANSWER = ("answer", "final_answer", "expected_answer", "solution", "response")
_FUNCTIONS = r"\\begin\{\w+\}|\\end\{\w+\}|\\[a-z]+|sqrt|a?(?:sin|cos|tan)|log|exp"


class Math:
    """The reward is 1 for a right final answer. A wrong one may be retried until `attempts` run out."""

    version = "2"
    idle_action = ""
    instructions = "Solve the problem. End with a line like: #### 42"

    def __init__(
        self,
        file: Path,
        test_file: Path | None = None,
        attempts: PositiveInt = 1,
        split_by: SplitBy = "question",
    ) -> None:
        self.file, self.test_file, self.attempts, self.split_by = file, test_file, attempts, split_by

    def tasks(self, split: Split) -> list[Task]:
        is_table = any(
            path and path.suffix.lower() in (".csv", ".tsv") for path in (self.file, self.test_file)
        )
        read, columns = partial(_read, is_table=is_table), (*QUESTION, *ANSWER)
        return read_tasks(self.file, self.test_file, split, read, columns=columns, split_by=self.split_by)

    def reset(self, task: Task, seed: int) -> Observation:
        self.task = task.data
        self.tried: list[str] = []
        return Observation(self.task["question"], state="[]")

    def details(self) -> dict[str, Any]:
        return {"answer": self.task["answer"]}

    def step(self, action: str) -> Outcome:
        expected = read_answer(self.task["answer"])
        given = final_answer(action, numeric=expected.value is not None)
        self.tried.append(str(given and (given.text if given.value is None else given.value)))
        if given and is_right(given, expected, plain(self.task["question"])):
            return Outcome(Observation("Right.", state="right"), 1.0, terminated=True, success=True)
        done = len(self.tried) >= self.attempts
        text = ("I see no final answer." if given is None else "Wrong.") + ("" if done else " Try again.")
        observation = Observation(text, state=str(sorted(self.tried)))
        return Outcome(observation, terminated=done, success=False, valid=given is not None)

    def expert(self) -> str:
        return self.task["solution"]


def is_right(given: Answer, expected: Answer, question: str) -> bool:
    if given.value is not None and expected.value is not None:
        return _same_number(given, expected, question)
    if _bare(given.text) == _bare(expected.text):
        return True
    # Algebra would reward repeating the question, or leaving its arithmetic undone.
    if _bare(given.text) in _bare(question) or (expected.value is not None and _is_arithmetic(given.text)):
        return False
    wanted = _formula(expected.text if expected.value is None else str(expected.value))
    formula = _formula(given.text)
    return bool(wanted and formula and re.search(r"[\d\\^+=]", wanted)) and equivalent(wanted, formula)


def _same_number(given: Answer, expected: Answer, question: str) -> bool:
    """Compare two numbers. Units must agree only if both have one. 50% equals both 50 and 0.5."""

    def scaled(answer: Answer) -> Fraction:
        asked_for = re.search(rf"\b(many|in) {answer.unit}s?\b", question)
        return (answer.value or Fraction()) * (1 if asked_for else SCALES.get(answer.unit, 1))

    actual, wanted = scaled(given), scaled(expected)
    if (given.unit == "%") != (expected.unit == "%"):
        return actual == wanted or (actual == 100 * wanted if given.unit == "%" else 100 * actual == wanted)
    units = {answer.unit.removesuffix("s") for answer in (given, expected) if answer.unit not in SCALES}
    return actual == wanted and len(units - {""}) < 2


def _bare(text: str) -> str:
    """Strip spaces, quotes, and the brackets of a choice such as (B)."""
    return re.sub(r"^\((\w)\)$", r"\1", "".join(text.split()).strip("\"'"))


def _is_arithmetic(text: str) -> bool:
    return not re.search(r"\^|sqrt|\\frac|\\binom", text)


def _formula(text: str) -> str:
    """Prepare text for Math-Verify, or return "" if it would misread it: words, a time, digits in a base."""
    text = re.sub(
        r"(?<=[\d}i]) +(?:(?:square|cubic) )?(?:units?|[ckm]m|meters?|inches|feet)(?:\^\d)?$", "", text
    )
    text = re.sub(r",? (?:or|and) ", ", ", text)
    misread = re.search(r"[a-z]{3}|\d ?[:_]|\d \d", re.sub(_FUNCTIONS, "|", text))
    return "" if misread or len(text) > LONGEST else text


def _read(row: Mapping[str, Any], is_table: bool) -> dict[str, str]:
    question, solution = text_field(row, *QUESTION), text_field(row, *ANSWER).strip()
    answer = [solution, *(solution[mark.start : mark.end] for mark in marked(solution))][-1].strip()
    if not question.strip() or not plain(answer):
        raise ValueError("its question or its answer is empty")
    if "\n" in answer:
        raise ValueError("its answer has several lines; end it with a line like '#### 42'")
    if re.fullmatch(r"(?i)nan|#n/a|#(div/0|value|ref|num)!|#name\?", answer):
        raise ValueError(f"its answer is {answer}, which marks a missing value")
    if is_table and re.fullmatch(r"-?\d[\d.\s]*,\d\d?", answer):
        raise ValueError(
            f"its answer {answer} is ambiguous; write a decimal point, or a space after the comma"
        )
    worked = re.sub(r"<<[^<>]*=[^<>]*>>", "", solution)  # GSM8K's notes for a calculator.
    return {
        "question": question,
        "answer": answer,
        "solution": f"#### {answer}" if answer == solution else worked,
    }
