"""`saltus evolve`: a run in which the text changes, and the weights do not."""

import dataclasses
import itertools
import json
import logging
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Any

import tomli_w

from saltus import files, logs, registry
from saltus.errors import SaltusError
from saltus.evolve import Lab, Method
from saltus.evolve.ledger import TEST, MeteredModel, OutOfBudget
from saltus.evolve.method import Verdict, rounds
from saltus.recipe import variables
from saltus.recipe.load import load_recipe
from saltus.recipe.schema import FORMAT, Recipe
from saltus.report.evolution import write_report
from saltus.rollout import Tally
from saltus.rollout.episodes import check_any_works
from saltus.rollout.local import chat_model_of
from saltus.rollout.played import with_metadata
from saltus.seeds import derive, wide
from saltus.train.data import DataRecord, as_first_split
from saltus.train.display import Display
from saltus.train.folder import RunFolder, folder_for
from saltus.train.held_out import attempts_at, play_held_out, score, stored_openings
from saltus.train.lifecycle import open_run
from saltus.train.setup import make_frozen_arena
from saltus.train.sources.base import plan_groups
from saltus.train.speaking import check_writer, ledger_in, make_writer
from saltus.train.tasks import order_of

log = logging.getLogger("saltus")


@dataclass(frozen=True)
class Evolution:
    """What a finished run of `saltus evolve` reports."""

    before: Tally
    after: Tally
    method: str
    model: str
    seed: int
    rounds: int
    stopped: str
    proposals: dict[str, int]
    """How many were `kept`, `rejected`, a `duplicate` or `invalid`. The last counts critiques too."""
    spent: dict[str, dict[str, int]]
    """The `calls` and `tokens` of the `actor`, the `writer` and the `test`."""
    result: str
    """A recipe with the evolved text."""
    broken: int = 0
    """How many episodes could not be scored on any try, in the search and the tests together."""
    format: int = FORMAT

    def __str__(self) -> str:
        spent = (
            f"{who} {usage['calls']:,} calls, {usage['tokens']:,} tokens" for who, usage in self.spent.items()
        )
        tasks = "held-out" if self.after.is_held_out else "test"
        return "\n".join(
            [
                f"Success of {self.model} on {tasks} tasks, seed {self.seed}:",
                f"  before  {self.before}",
                f"  after   {self.after}",
                *[f"{self.broken} episodes could not be scored, and count as failures."] * bool(self.broken),
                f"{self.rounds} rounds, until {self.stopped}. Proposals: "
                + ", ".join(f"{count} {fate}" for fate, count in self.proposals.items()),
                f"Spent: {'; '.join(spent)}. The result is {self.result}",
            ]
        )


def evolve(
    recipe: str | Path,
    changes: Mapping[str, Any] | None = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    progress: bool = False,
) -> Evolution:
    """Improve the agent's text by the recipe's `evolve.method`. The arguments are those of `train`."""
    resolved = load_recipe(recipe, changes)
    if not resolved.evolve:
        known = ", ".join(registry.provided("evolve"))
        raise SaltusError(f"{recipe} has no evolve.method; choose one of {known}, with --set method=NAME")
    if resolved.source["name"] != resolved.source.default:
        raise SaltusError(f"the source {resolved.source['name']} is for `saltus train`; leave out [source]")
    check_writer(resolved)
    folder = folder_for(recipe, out, resume)
    with open_run(folder, resume, progress) as run:
        if folder.recipe.exists():
            resolved = folder.reconcile(resolved)
        run.display.say(f"{'Resuming the' if folder.recipe.exists() else 'Starting a'} run in {folder.path}")
        search = _Run(resolved, folder, run.display)
        again = f"saltus evolve {shlex.quote(str(folder.path))} --resume"
        with run.resumable(search.data.write, search.is_blank, again):
            folder.begin(resolved, None)
            return search.run()


class _Run:
    def __init__(self, recipe: Recipe, folder: RunFolder, display: Display) -> None:
        self.recipe, self.folder, self.display = recipe, folder, display
        self.ledger = ledger_in(folder.path, recipe)
        self.arena, tasks = make_frozen_arena(recipe, display)
        self.data = DataRecord(folder, recipe, self.arena, tasks)
        self.data.check()
        self.tasks = tasks = as_first_split(folder, tasks)
        self.test_tasks = tasks.held_out("test", recipe.eval.tasks)
        order = order_of(self.arena.make_env, tasks.splits["train"], derive(recipe.seed, "evolve"))
        self.lab = Lab(
            replace(self.arena, model=MeteredModel(chat_model_of(self.arena), self.ledger, "actor")),
            make_writer(recipe, chat_model_of(self.arena), self.ledger),
            recipe.agent.written(),
            lambda places: plan_groups(order, places, 1, places.start),
            attempts_at(tasks.validation(recipe.eval.validation_tasks)),
            recipe.eval.temperature,
            folder.path / "episodes",
            Random(order.seed),
        )
        self.method: Method = recipe.evolve(self.lab)
        self.verdicts: list[Verdict] = []
        self.metrics: list[dict[str, Any]] = []

    def is_blank(self) -> bool:
        return not any(usage["tokens"] for usage in self.ledger.spent.values())

    def run(self) -> Evolution:
        recipe, folder = self.recipe, self.folder
        if recipe.budget.calls or recipe.budget.tokens:
            self.display.say("The two tests, before and after, are outside the budget.")
        self.data.write()
        before = self.test("before", recipe)
        stopped = self.search()
        changes, texts = self.method.result()
        for name, text in texts.items():
            _write_keeping(folder.path / name, text)
        tables = recipe.model_dump(exclude_none=True, exclude={"about", "evolve", "writer", "budget"})
        tables = variables.for_disk(tables | {"agent": {**recipe.agent, **changes}}, folder.path)
        _write_keeping(folder.evolved, tomli_w.dumps(tables))
        after = self.test("after", load_recipe(folder.evolved), stored_openings(folder.path))
        self.data.write()
        result = Evolution(
            before,
            after,
            recipe.evolve["method"],
            recipe.endpoint.model or recipe.model.name,
            recipe.seed,
            len(self.metrics),
            stopped,
            self.counts(),
            {account: dict(usage) for account, usage in sorted(self.ledger.spent.items())},
            str(folder.evolved),
            self.lab.broken + before.broken + after.broken,
        )
        files.write_json(folder.summary, dataclasses.asdict(result))
        write_report(folder.path / "report.html", str(result), list(map(_as_row, self.verdicts)), texts)
        return result

    def search(self) -> str:
        """Run rounds of proposals, and return the reason for stopping."""
        most = self.recipe.budget.rounds
        self.display.stage("evolve", 0, most)
        self.display.doing("playing")
        try:
            for number, verdicts in enumerate(itertools.islice(rounds(self.method), most), 1):
                self.verdicts += verdicts
                spent = sum(
                    (usage for name, usage in self.ledger.spent.items() if name != TEST), Counter[str]()
                )
                top = max((verdict.score for verdict in verdicts if verdict.score is not None), default=None)
                self.metrics.append(
                    {"update": number, "stage": "evolve", "score": top, **self.counts(), **spent}
                )
                for path, rows in {
                    self.folder.metrics: self.metrics,
                    self.folder.path / "proposals.jsonl": list(map(_as_row, self.verdicts)),
                }.items():
                    files.write_text(path, "".join(json.dumps(row) + "\n" for row in rows))
                detail = f"{self.counts()['kept']} of {len(self.verdicts)} kept, {spent['calls']:,} calls"
                self.display.advance("evolve", detail, number, most)
        except OutOfBudget as spent_all:
            return str(spent_all)
        return f"budget.rounds = {most} is spent" if len(self.metrics) == most else "the method ended"

    def counts(self) -> dict[str, int]:
        kept, dropped = sum(verdict.kept for verdict in self.verdicts), self.lab.counts
        invalid = dropped["invalid"] + self.lab.writer.invalid
        return {
            "kept": kept,
            "rejected": len(self.verdicts) - kept,
            "duplicate": 0,
            **dropped,
            "invalid": invalid,
        }

    def test(self, name: str, recipe: Recipe, trained_on: Sequence[int] = ()) -> Tally:
        path, speaker = (
            self.folder.held_out / f"{name}.jsonl",
            MeteredModel(chat_model_of(self.arena), self.ledger, TEST),
        )
        named = (value for value in recipe.agent.settings.values() if isinstance(value, Path))
        contents = b"".join(file.read_bytes() for file in named if file.is_file())
        trial = f"{wide(recipe.agent.written(), contents):016x}"  # The agent's settings, and their files.
        stored = logs.read(path) if path.exists() else []
        if not stored or any(e.broken or e.metadata.get("trial") != trial for e in stored):
            self.display.doing("test")
            arena = replace(self.arena, model=speaker, agent=recipe.agent.build())
            played = play_held_out(arena, self.test_tasks, recipe.eval)
            logs.write(path, [with_metadata(episode, {"trial": trial}) for episode in played])
        played = logs.read(path)
        result = score(played, recipe.eval, self.tasks, trained_on)
        check_any_works(played)
        self.display.say(f"Test success ({name}): {result}")
        return result


def _write_keeping(path: Path, text: str) -> None:
    """An earlier result may have been edited, so it is moved aside."""
    if path.exists() and path.read_bytes() != text.encode():
        names = (path.with_stem(f"{path.stem}-earlier-{number}") for number in itertools.count(1))
        path.rename(next(name for name in names if not name.exists()))
    files.write_text(path, text)


def _as_row(verdict: Verdict) -> dict[str, Any]:
    row = dataclasses.asdict(verdict)
    return row.pop("proposal") | row
