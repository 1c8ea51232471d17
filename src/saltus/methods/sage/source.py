"""SAGE's source: similar tasks in a row, with a library of skills carried from each to the next."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from random import Random

from pydantic import PositiveInt

from saltus.credit.embeddings import ENCODER
from saltus.declarations import declare
from saltus.errors import SaltusError
from saltus.methods.sage.agent import LIBRARY
from saltus.methods.sage.library import Library, Retrieval, Way, read_skills, write_skills
from saltus.records import Task
from saltus.rollout import Attempt
from saltus.seeds import derive
from saltus.train.sources.base import NO_REPLAY, Memory, Source, next_positions
from saltus.train.tasks import TaskOrder

log = logging.getLogger("saltus")


@declare(prevents=NO_REPLAY)
@dataclass
class Chains(Source):
    """A training chain is `length` tasks of one scenario, and starts with no skills.

    In evaluation, `retrieval` says which skills a task is offered: those of its `scenario`; those whose task
    had a similar instruction, by word pairs (`ngram`) or by `encoder`'s embeddings (`instruction`); those
    whose code is nearest to the instruction (`skill`); or `none`. Similarity must reach `threshold`, by
    default 0.5 for `ngram` and 0.65 for `instruction`, and the `most` best are offered with what they call.
    `library` is a folder of skills to start from, and `save` adds the first pass's new skills to it.
    """

    warms_up = True

    length: PositiveInt = 2
    retrieval: Way = "scenario"
    threshold: float | None = None
    most: PositiveInt = 5
    encoder: str = ENCODER
    library: Path | None = None
    save: bool = False

    def __post_init__(self) -> None:
        if self.save and not self.library:
            raise SaltusError("source.save needs source.library, the folder to add the new skills to")
        if self.library and not (self.save or self.library.exists()):
            raise SaltusError(f"source.library: there is no folder {self.library}")
        self._retrieval = Retrieval(self.retrieval, self.threshold, self.most, self.encoder)
        self.stored = read_skills(self.library) if self.library else []
        self.grown = Library(self._retrieval)

    def attempts(self, update: int, memory: Memory) -> list[Attempt]:
        """Each position in a chain is a group, so an update has `rollout.tasks` groups, like any other."""
        settings, attempts = self.supplies.arena.settings, []
        if settings.tasks % self.length:
            raise SaltusError("rollout.tasks and warmup.episodes must be multiples of source.length")
        for number, place in enumerate(next_positions(memory, settings.tasks // self.length)):
            first, seed = self._firsts[place], derive(self._firsts.seed, "reset", place)
            others = [task for task in self._scenarios[_scenario(first)] if task is not first]
            chain = [first, *Random(seed).sample(others, self.length - 1)]
            names = [f"{update}.{number * self.length + i}" for i in range(self.length)]
            for member in range(settings.group_size):
                links = zip(chain, names, strict=True)
                unlinked = (Attempt(task, seed, f"{name}.{member}", name) for task, name in links)
                attempts += _linked(unlinked, Library(Retrieval()))
        return attempts

    def held_out(self, attempts: Sequence[Attempt], memory: Memory) -> Sequence[Attempt]:
        """Each pass over the tasks has a library. Tasks that cannot share a skill are played concurrently."""
        way, passes = self.retrieval, Counter[str]()
        chains: dict[tuple[int, str], list[Attempt]] = defaultdict(list)
        for attempt in attempts:
            task = attempt.task
            apart = _scenario(task) if way == "scenario" else task.id if way == "none" else ""
            chains[passes[task.id], apart].append(attempt)
            passes[task.id] += 1
        asked = {attempt.task.data.get("instruction") for attempt in attempts}
        fair = [skill for skill in self.stored if not skill.task or skill.task not in asked]
        withheld = len(self.stored) - len(fair)
        if withheld:
            log.info("Withholding %d skills of source.library, which were written for these tasks.", withheld)
        libraries = [Library(self._retrieval, fair) for _ in range(max(passes.values()))]
        self.grown = libraries[0]
        return [one for (number, _), chain in chains.items() for one in _linked(chain, libraries[number])]

    def export(self, run: Path | None) -> None:
        for folder in filter(None, [run and run / "skills", self.library if self.save else None]):
            saved = Library(self._retrieval, read_skills(folder)).skills
            known = {(skill.scenario, skill.code) for skill in saved}
            new = [skill for skill in self.grown.skills if (skill.scenario, skill.code) not in known]
            write_skills(folder, new)
            log.info("Added %d skills to %s", len(new), folder)

    @cached_property
    def _scenarios(self) -> Mapping[str, list[Task]]:
        scenarios = defaultdict(list)
        for task in self.supplies.tasks.splits["train"]:
            scenarios[_scenario(task)].append(task)
        return scenarios

    @cached_property
    def _firsts(self) -> TaskOrder:
        every = self.supplies.tasks.splits["train"]
        eligible = [task for task in every if len(self._scenarios[_scenario(task)]) >= self.length]
        if not eligible:
            raise SaltusError(f"no scenario has {self.length} training tasks; lower source.length")
        if len(eligible) < len(every):
            log.warning(
                "leaving out %d tasks whose scenarios are too small for a chain", len(every) - len(eligible)
            )
        return TaskOrder(eligible, self.supplies.order.seed)


def _scenario(task: Task) -> str:
    if task.data.get("scenario") is None:
        raise SaltusError(f"chains need a scenario in each task's data, and the task {task.id!r} has none")
    return str(task.data["scenario"])


def _linked(attempts: Iterable[Attempt], library: Library) -> list[Attempt]:
    chain: list[Attempt] = []
    for attempt in attempts:
        chain.append(replace(attempt, given={LIBRARY: library}, after=chain[-1].id if chain else None))
    return chain
