"""Buying the right thing from a generated catalogue."""

import random
import re
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any

from pydantic import Field

from saltus.envs.contract import Observation, Outcome, Split, split_of
from saltus.records import Task

KINDS = ("bag", "belt", "cap", "coat", "hat", "scarf", "shirt", "vest")
MATERIALS = ("cotton", "denim", "leather", "linen", "silk", "wool")
OPTIONS = {
    "colour": ("black", "blue", "green", "grey", "red", "white"),
    "size": ("small", "medium", "large"),
}
PRICES = range(10, 70, 10)
TASKS_DRAWN = 2000

Product = Mapping[str, Any]


class Shop:
    """Search, open a product, choose its options and buy it, for a reward from 0 to 1."""

    version = "1"
    instant = True

    def __init__(
        self,
        kinds: Annotated[int, Field(ge=1, le=8)] = 4,
        products: Annotated[int, Field(ge=1, le=6)] = 4,
        options: Annotated[int, Field(ge=0, le=2)] = 2,
        max_steps: Annotated[int, Field(ge=3)] = 12,
    ) -> None:
        self.shape, self.max_steps = (kinds, products, options), max_steps

    def tasks(self, split: Split) -> list[Task]:
        return [task for task in _tasks(*self.shape) if split_of(_describe_goal(task.data["goal"])) == split]

    def reset(self, task: Task, seed: int) -> Observation:
        self.goal: Product = task.data["goal"]
        self.catalogue: dict[str, Product] = task.data["catalogue"]
        goal = _describe_goal(self.goal)
        self.instructions = f"Commands: search WORDS, open ITEM, choose OPTION, back, buy.\nGoal: buy {goal}."
        self.results: list[str] = []
        self.item: str | None = None
        self.chosen: dict[str, str] = {}
        self.opened: set[str] = set()
        self.steps = 0
        return self._look()

    def step(self, action: str) -> Outcome:
        self.steps += 1
        verb, *words = re.findall(r"\w+", action.lower()) or [""]
        command = " ".join([verb, *words])
        valid = command in self._choices() or (verb == "search" and bool(words))
        if valid and self.item and verb == "buy":
            score = self._score(self.catalogue[self.item])
            observation = Observation(f"Bought. Score {score:.2f}.", state=f"bought {score:.2f}")
            return Outcome(observation, score, terminated=True, success=score == 1)
        if valid:
            self._do(verb, words)
        observation = self._look("" if valid else "Cannot do that. ")
        return Outcome(observation, truncated=self.steps >= self.max_steps, success=False, valid=valid)

    def expert(self) -> str:
        """Open the likely results in order, since a product's options are known only once seen."""
        likely = [
            name
            for name, product in self.catalogue.items()
            if _fits(product, self.goal) and (name not in self.opened or _offers(product, self.goal))
        ]
        if self.item in likely:
            lacking = [want for name, want in self.goal["options"].items() if self.chosen.get(name) != want]
            return f"choose {lacking[0]}" if lacking else "buy"
        if likely[0] not in self.results:
            return f"search {self.goal['kind']}"
        return "back" if self.item else f"open {likely[0]}"

    def _do(self, verb: str, words: list[str]) -> None:
        if self.item and verb == "choose":
            self.chosen |= {name: words[0] for name, values in OPTIONS.items() if words[0] in values}
            return
        self.item, self.chosen = None, {}
        if verb == "open":
            self.item = words[0]
            self.opened.add(self.item)
        elif verb == "search":
            shared = {name: len({p["kind"], p["material"]} & {*words}) for name, p in self.catalogue.items()}
            best = max(1, *shared.values())
            self.results = [name for name in shared if shared[name] == best]

    def _score(self, product: Product) -> float:
        """Return the share of the goal's requirements that are met, or 0 for another kind of product."""
        goal = self.goal
        met = [product["material"] == goal["material"], product["price"] < goal["under"]]
        met += [self.chosen.get(name) == wanted for name, wanted in goal["options"].items()]
        return sum(met) / len(met) if product["kind"] == goal["kind"] else 0.0

    def _choices(self) -> list[str]:
        if self.item:
            offered = self.catalogue[self.item]["options"].values()
            here = [*(f"choose {value}" for values in offered for value in values), "back", "buy"]
        else:
            here = [f"open {name}" for name in self.results]
        return here + sorted({f"search {product['kind']}" for product in self.catalogue.values()})

    def _look(self, remark: str = "") -> Observation:
        def line(name: str) -> str:
            return "{}: {material} {kind}, ${price}.".format(name, **self.catalogue[name])

        chosen = [self.chosen[name] for name in OPTIONS if name in self.chosen]
        if self.item:
            offered = self.catalogue[self.item]["options"]
            lines = [line(self.item), *(f"{name.title()}: {', '.join(offered[name])}." for name in offered)]
            lines += [f"Chosen: {', '.join(chosen)}."] if chosen else []
        else:
            lines = list(map(line, self.results)) or ["No results."]
        state = repr((self.results, self.item, chosen, sorted(self.opened)))
        return Observation(remark + " ".join(lines), tuple(self._choices()), state)


def _describe_goal(goal: Product) -> str:
    return ", ".join(
        [f"{goal['material']} {goal['kind']}", *goal["options"].values(), f"under ${goal['under']}"]
    )


def _fits(product: Product, goal: Product) -> bool:
    return all(product[key] == goal[key] for key in ("kind", "material")) and product["price"] < goal["under"]


def _offers(product: Product, goal: Product) -> bool:
    return all(wanted in product["options"][name] for name, wanted in goal["options"].items())


@cache
def _tasks(kinds: int, products: int, options: int) -> list[Task]:
    """Generate tasks, each with its own catalogue, and a goal taken from one of its products."""
    rng, tasks = random.Random(0), []
    for number in range(TASKS_DRAWN):
        catalogue: dict[str, Product] = {}
        for kind in sorted(rng.sample(KINDS, kinds)):
            materials = rng.sample(MATERIALS, 3)  # Few, so that price and options often have to decide.
            for _ in range(products):
                catalogue[str(len(catalogue) + 1)] = {
                    "kind": kind,
                    "material": rng.choice(materials),
                    "price": rng.choice(PRICES),
                    "options": {name: rng.sample(OPTIONS[name], 2) for name in list(OPTIONS)[:options]},
                }
        target = rng.choice(list(catalogue.values()))
        goal = {
            "kind": target["kind"],
            "material": target["material"],
            "under": target["price"] + rng.choice((5, 15)),
            "options": {name: rng.choice(values) for name, values in target["options"].items()},
        }
        tasks.append(Task(f"{number}: {_describe_goal(goal)}", {"goal": goal, "catalogue": catalogue}))
    return tasks
