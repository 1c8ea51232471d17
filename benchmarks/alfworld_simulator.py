"""Checks the ALFWorld simulator against the stock engine, and times both.

python benchmarks/alfworld_simulator.py ~/.cache/alfworld --cache /tmp/transcripts --memoize

The games are ALFWorld's own (github.com/alfworld/alfworld), from `alfworld-download`. Each is played twice on
the stock engine: by a random walk, and by the searching teacher until it wins. The simulator then replays the
commands, and must give the same text, admissible commands, `won` and facts at every step. The stock engine's
transcripts are kept in the cache folder, so a run resumes, and a second comparison takes seconds.

It needs the `alfworld` extra, and exits with 1 if the engines differ. Times are CPU times.
"""

import argparse
import gzip
import hashlib
import importlib.util
import json
import random
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from statistics import mean
from typing import Any

from saltus.envs.adapters.alfworld.notes import GOAL, Notes
from saltus.envs.adapters.alfworld.simulator import Simulator, View
from saltus.envs.adapters.alfworld.stock import StockEngine
from saltus.envs.adapters.alfworld.tasks import Games
from saltus.envs.adapters.alfworld.teacher import Prior, next_command

MAX_EXPERT_STEPS = 150
Player = Callable[[View], str | None]


class RandomWalk:
    """Chooses a verb, the less used the likelier, and then a command. One command in ten is inadmissible."""

    def __init__(self, seed: str, steps: int) -> None:
        self.rng, self.steps = random.Random(seed), steps
        self.used: Counter[str] = Counter()
        self.offered = {"dance"}

    def __call__(self, view: View) -> str | None:
        if self.used.total() == self.steps:
            return None
        self.offered.update(view.commands)
        by_verb = defaultdict(list)
        for command in view.commands:
            by_verb[command.split()[0]].append(command)
        if self.rng.random() < 0.1:
            self.used["inadmissible"] += 1
            return self.rng.choice(sorted(self.offered - set(view.commands)))
        weights = [0.4 if verb == "go" else 1 / (1 + self.used[verb]) for verb in by_verb]
        [verb] = self.rng.choices(list(by_verb), weights)
        self.used[verb] += 1
        return self.rng.choice(by_verb[verb])


class ExpertWalk:
    """The teacher's commands. After each that changes an object, it examines the object if it can."""

    def __init__(self, prior: Prior) -> None:
        self.prior, self.commands = prior, []

    def __call__(self, view: View) -> str | None:
        if view.won or len(self.commands) == MAX_EXPERT_STEPS:
            return None
        if self.commands:
            self.notes.update(self.commands[-1], view.text)
        else:
            self.notes = Notes(view.text)
        treated = self.commands and re.match(r"(?:clean|heat|cool) (.*) with ", self.commands[-1])
        command = f"examine {treated[1]}" if treated else next_command(self.notes, view.commands, self.prior)
        self.commands.append(command)
        return command


def timed(engine: Simulator | StockEngine, call: Callable[[], View], command: str | None) -> dict[str, Any]:
    start = time.process_time()
    view = call()
    seconds = time.process_time() - start
    return view._asdict() | {"facts": engine.facts(), "command": command, "seconds": seconds}


def record(engine: StockEngine, game: dict[str, Any], player: Player) -> list[dict[str, Any]]:
    steps = [timed(engine, partial(engine.reset, game), None)]
    while (command := player(View(*(steps[-1][field] for field in View._fields)))) is not None:
        steps.append(timed(engine, partial(engine.step, command), command))
    return steps


def replay(game: dict[str, Any], transcript: list[dict[str, Any]]) -> list[dict[str, Any]]:
    simulator = Simulator()
    steps = [timed(simulator, partial(simulator.reset, game), None)]
    commands = [step["command"] for step in transcript[1:]]
    return steps + [timed(simulator, partial(simulator.step, command), command) for command in commands]


def with_newer_wording(game: dict[str, Any]) -> dict[str, Any]:
    """The game with the domain and grammar of the `alfworld` package, as later downloads have them."""
    data = Path(importlib.util.find_spec("alfworld").origin).parent / "data"
    task = re.search(rf'{GOAL}([^"]*)\."', game["grammar"])[1]
    grammar = (data / "alfred.twl2").read_text().replace("UNKNOWN GOAL", task)
    return game | {"pddl_domain": (data / "alfred.pddl").read_text(), "grammar": grammar}


def memoize_stock() -> None:
    """Spare TextWorld parsing each template again, and deep copies of objects that it never changes."""
    from textworld.envs.pddl import logic, textgen
    from textworld.generator.game import EntityInfo
    from textworld.logic import Placeholder, Rule, Variable

    textgen._parse_and_convert = lru_cache(4096)(textgen._parse_and_convert)
    logic._parse_and_convert = lru_cache(4)(logic._parse_and_convert)
    Rule.parse_conjunctive_query = lru_cache(4096)(Rule.parse_conjunctive_query)
    for kind in (EntityInfo, Placeholder, Variable):
        kind.__deepcopy__ = lambda self, memo: self


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root", type=Path, help="the folder that holds json_2.1.1")
    parser.add_argument("--cache", type=Path, required=True, help="for the stock engine's transcripts")
    parser.add_argument("--steps", type=int, default=30, help="of each random walk")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="play only every Nth game")
    parser.add_argument("--newer", action="store_true", help="use the alfworld package's domain and grammar")
    parser.add_argument("--memoize", action="store_true", help="speed up the stock engine, and its times")
    options = parser.parse_args(arguments)
    options.cache.mkdir(parents=True, exist_ok=True)
    if options.memoize:
        memoize_stock()
    games, stock = Games.under(options.root), StockEngine()
    training = games.official("train")
    prior = Prior(games.layouts(training))
    ids = (training + games.official("test"))[:: options.every]
    counts: Counter[str] = Counter()
    verbs: Counter[str] = Counter()
    seconds = defaultdict(list)
    for number, task_id in enumerate(ids, 1):
        game = with_newer_wording(games.load(task_id)) if options.newer else games.load(task_id)
        key = json.dumps([task_id, game, options.steps, options.memoize], sort_keys=True)
        file = options.cache / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json.gz"
        if not file.exists():
            players = {"random": RandomWalk(task_id, options.steps), "expert": ExpertWalk(prior)}
            walks = {name: record(stock, game, player) for name, player in players.items()}
            unfinished = file.with_suffix(".tmp")
            unfinished.write_bytes(gzip.compress(json.dumps(walks).encode()))
            unfinished.replace(file)
            print(f"recorded {number} of {len(ids)}", file=sys.stderr, flush=True)
        walks = json.loads(gzip.decompress(file.read_bytes()))
        counts["expert wins"] += walks["expert"][-1]["won"]
        for name, expected in walks.items():
            actual = replay(game, expected)
            counts[f"{name} steps"] += len(expected) - 1
            for engine, steps in (("stock", expected), ("simulator", actual)):
                seconds[engine, "first reset" if name == "random" else "later reset"] += [steps[0]["seconds"]]
                seconds[engine, "step"] += [step["seconds"] for step in steps[1:]]
            verbs.update(
                step["command"].split()[0] if step["command"] in before["commands"] else "(inadmissible)"
                for before, step in pairwise(expected)
            )
            for i, (theirs, ours) in enumerate(zip(expected, actual, strict=True)):
                for field in (*View._fields, "facts"):
                    if theirs[field] != ours[field]:
                        counts["mismatches"] += 1
                        print(f"{task_id}, {name} walk, step {i} ({theirs['command']}), {field}:")
                        print(f"  stock:     {theirs[field]!r}\n  simulator: {ours[field]!r}", flush=True)
    stock.close()
    print(f"{len(ids)} games, of which the expert won {counts['expert wins']}")
    print(f"{counts['random steps']} random steps and {counts['expert steps']} expert steps")
    print(", ".join(f"{verb} {count}" for verb, count in verbs.most_common()))
    for (engine, call), times in sorted(seconds.items()):
        print(f"{engine:10} {call:12} {1000 * mean(times):9.2f} ms")
    print(f"{counts['mismatches']} mismatches")
    return int(counts["mismatches"] > 0)


if __name__ == "__main__":
    sys.exit(main())
