"""A library of skills, the ways to pick from it, and its folder of Python files."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from saltus import files
from saltus.credit.embeddings import embed, load_encoder
from saltus.errors import SaltusError, check_format
from saltus.methods.sage.code import functions_in, names_in

FORMAT = 1
Way = Literal["scenario", "ngram", "instruction", "skill", "none"]
THRESHOLDS = {"ngram": 0.5, "instruction": 0.65, "skill": -1.0}
_HEADER = re.compile(r"^# (format|scenario|task): (.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Skill:
    name: str
    code: str
    scenario: str | None = None
    task: str | None = None
    """The instruction that it was written for."""
    maker: str | None = None
    """The id of that episode; `None` once it has been stored."""


@dataclass(frozen=True)
class Retrieval:
    way: Way = "scenario"
    threshold: float | None = None
    most: int = 5
    encoder: str = ""

    def pick(self, skills: Sequence[Skill], scenario: str | None, task: str) -> list[Skill]:
        """A skill that says nothing of where it is from, as one written by hand, suits every task."""
        if self.way == "none":
            return []
        if self.way == "scenario":
            return [skill for skill in skills if skill.scenario in (None, scenario)]
        texts = [skill.code if self.way == "skill" else skill.task or task for skill in skills]
        floor = THRESHOLDS[self.way] if self.threshold is None else self.threshold
        ranked = sorted(zip(self._likeness(task, texts), itertools.count()))  # Of equals, the newest is last.
        return [skills[at] for likeness, at in ranked[-self.most :] if likeness >= floor]

    def _likeness(self, task: str, texts: list[str]) -> list[float]:
        if self.way == "ngram" or not texts:
            own = _bigrams(task)
            return [len(own & other) / len(own | other) for other in map(_bigrams, texts)]
        vectors = embed([task, *texts], load_encoder(self.encoder))
        return (vectors[1:] @ vectors[0]).tolist()


class Library:
    """A skill replaces the one of the same name and scenario."""

    def __init__(self, retrieval: Retrieval, skills: Iterable[Skill] = ()) -> None:
        self.retrieval = retrieval
        self.skills: list[Skill] = []
        for skill in skills:
            self.add(skill)

    def add(self, new: Skill) -> None:
        self.skills = [*(s for s in self.skills if (s.name, s.scenario) != (new.name, new.scenario)), new]

    def offer(self, scenario: str | None, task: str) -> dict[str, Skill]:
        """What is picked, and the skills that those call. Of two with one name, the better match stays."""
        picked = self.retrieval.pick(self.skills, scenario, task)
        offered = {skill.name: skill for skill in sorted(picked, key=lambda own: own.task is not None)}
        for skill in list(offered.values()):
            kin = {other.name: other for other in self.skills if other.scenario == skill.scenario}
            offered = reached([skill.name], kin) | offered
        return offered


def reached(names: Iterable[str], known: Mapping[str, Skill]) -> dict[str, Skill]:
    """Those of `names` that are known, and all that their code names in turn."""
    found = sorted(known.keys() & set(names))
    for name in found:
        found += sorted((known.keys() & names_in(known[name].code)) - set(found))
    return {name: known[name] for name in found}


def read_skills(folder: Path) -> list[Skill]:
    """The functions in the folder's Python files, in order of the files' names. None is executed."""
    if folder.is_file():
        raise SaltusError(f"{folder} is a file; a library of skills is a folder of them")
    skills = []
    for path in sorted(folder.glob("*.py")):
        try:
            text = path.read_text(encoding="utf-8-sig")
            head = "\n".join(itertools.takewhile(lambda line: line.startswith("#"), text.split("\n")))
            written = dict(_HEADER.findall(head))
            check_format(path, int(written.pop("format", "1")), FORMAT)  # First: the rest may have changed.
            header = {key: json.loads(value) for key, value in written.items()}
        except (ValueError, TypeError, RecursionError):
            raise SaltusError(f'{path} should be UTF-8, with comments like # scenario: "name"') from None
        functions = functions_in(text)
        if not functions or len(functions) < len(re.findall(r"^(?:async )?def ", text, re.MULTILINE)):
            raise SaltusError(
                f"{path} should be valid Python that defines plain functions, each once, "
                "with no decorator, no computed default, and no name of a built-in"
            )
        labels = {key: None if value is None else str(value) for key, value in header.items()}
        skills += [Skill(name, code, **labels) for name, code in functions.items()]
    return skills


def write_skills(folder: Path, skills: Iterable[Skill]) -> None:
    """Add a numbered file for each. None is overwritten: a later one replaces an earlier when read."""
    folder.mkdir(parents=True, exist_ok=True)
    taken = [int(found[0]) for path in folder.iterdir() if (found := re.match("[0-9]+", path.name))]
    for number, skill in enumerate(skills, max(taken, default=0) + 1):
        header = {"format": FORMAT, "scenario": skill.scenario, "task": skill.task}
        lines = [f"# {key}: {json.dumps(value)}" for key, value in header.items()]
        files.write_text(folder / f"{number:05d}-{skill.name:.60}.py", "\n".join([*lines, skill.code, ""]))


def _bigrams(text: str) -> set[tuple[str, ...]]:
    words = re.findall(r"\w+", text.lower())
    return set(itertools.pairwise(words)) or {tuple(words)}
