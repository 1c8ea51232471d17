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
from saltus.train.sources.base import NO_REPLAY, Memory, Source, draw
from saltus.train.tasks import TaskOrder

log = logging.getLogger("saltus")


@declare(prevents=NO_REPLAY)
@dataclass
class Chains(Source):
    """Training chains come from one scenario and start with no skills. Evaluation starts from `library`."""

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
        self._picking = Retrieval(self.retrieval, self.threshold, self.most, self.encoder)
        self.stored = read_skills(self.library) if self.library else []
        self.grown = Library(self._picking)

    def attempts(self, update: int, memory: Memory) -> list[Attempt]:
        """Each place in a chain is a group, so an update has `rollout.tasks` groups, like any other."""
        settings, attempts = self.supplies.arena.settings, []
        if settings.tasks % self.length:
            raise SaltusError("rollout.tasks and warmup.episodes must be multiples of source.length")
        for number, place in enumerate(draw(memory, settings.tasks // self.length)):
            first, seed = self._firsts[place], derive(self._firsts.seed, "reset", place)
            others = [task for task in self._scenarios[_scenario(first)] if task is not first]
            chain = [first, *Random(seed).sample(others, self.length - 1)]
            names = [f"{update}.{number * self.length + at}" for at in range(self.length)]
            for member in range(settings.group_size):
                own = (
                    Attempt(t, seed, f"{name}.{member}", name) for t, name in zip(chain, names, strict=True)
                )
                attempts += _linked(own, Library(Retrieval()))
        return attempts

    def held_out(self, attempts: Sequence[Attempt], memory: Memory) -> Sequence[Attempt]:
        """Each pass over the tasks has a library. Tasks that cannot share a skill are played side by side."""
        way, passes = self.retrieval, Counter[str]()
        chains: dict[tuple[int, str], list[Attempt]] = defaultdict(list)
        for attempt in attempts:
            task = attempt.task
            apart = _scenario(task) if way == "scenario" else task.id if way == "none" else ""
            chains[passes[task.id], apart].append(attempt)
            passes[task.id] += 1
        asked = {attempt.task.data.get("instruction") for attempt in attempts}
        fair = [skill for skill in self.stored if not skill.task or skill.task not in asked]
        if withheld := len(self.stored) - len(fair):
            log.info("Withholding %d skills of source.library, which were written for these tasks.", withheld)
        libraries = [Library(self._picking, fair) for _ in range(max(passes.values()))]
        self.grown = libraries[0]
        return [one for (number, _), chain in chains.items() for one in _linked(chain, libraries[number])]

    def export(self, run: Path | None) -> None:
        for folder in filter(None, [run and run / "skills", self.library if self.save else None]):
            there = Library(self._picking, read_skills(folder)).skills
            known = {(skill.scenario, skill.code) for skill in there}
            write_skills(folder, new := [s for s in self.grown.skills if (s.scenario, s.code) not in known])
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
        able = [task for task in every if len(self._scenarios[_scenario(task)]) >= self.length]
        if not able:
            raise SaltusError(f"no scenario has {self.length} training tasks; lower source.length")
        if len(able) < len(every):
            log.warning(
                "leaving out %d tasks whose scenarios are too small for a chain", len(every) - len(able)
            )
        return TaskOrder(able, self.supplies.order.seed)


def _scenario(task: Task) -> str:
    if task.data.get("scenario") is None:
        raise SaltusError(f"chains need a scenario in each task's data, and the task {task.id!r} has none")
    return str(task.data["scenario"])


def _linked(attempts: Iterable[Attempt], library: Library) -> list[Attempt]:
    chain: list[Attempt] = []
    for attempt in attempts:
        chain.append(replace(attempt, given={LIBRARY: library}, after=chain[-1].id if chain else None))
    return chain
