"""A task whose best instruction is known, and scripted models that play it. These test logic alone."""

import json
import random
import re
import threading
from contextlib import contextmanager

from saltus import Task
from saltus.envs import Observation, Outcome
from saltus.train import evolve
from support.endpoints import endpoint

GOOD = ("alpha", "beta", "gamma")
BEST = " ".join(GOOD)


class Noisy:
    """The reply "skill N" wins with a chance that rises with N, from 10% at 0 to 85% at 3."""

    def __init__(self, turns: int = 1):
        self.turns = turns

    def tasks(self, split):
        return [Task(f"{split}-{number}") for number in range(200)]

    def reset(self, task, seed):
        self.id, self.luck, self.turn = task.id, random.Random(seed).random(), 1
        return f"Task {task.id}, turn 1."

    def step(self, action):
        self.turn += 1
        if self.turn <= self.turns:
            return f"Task {self.id}, turn {self.turn}.", 0.0, False
        skill = int(found[1]) if (found := re.fullmatch(r"skill (\d)", action)) else 0
        return "The end.", float(self.luck < 0.1 + 0.25 * skill), True


class Nim:
    """Take 1 or 2, and whoever takes the last wins. The model plays both sides."""

    def reset(self, task, seed):
        self.pile, self.theirs = random.Random(seed).randint(5, 9), seed % 2 == 1
        return self.look()

    def look(self):
        return Observation(f"Pile {self.pile}", ["1", "2"], actor="opponent" if self.theirs else None)

    def step(self, action):
        self.pile -= int(action)
        if self.pile <= 0:
            return Outcome("Over.", -1.0 if self.theirs else 1.0, terminated=True)
        self.theirs = not self.theirs
        return Outcome(self.look())


def skill_of(text):
    return sum(word in text for word in GOOD)


def section(prompt, name):
    return next(
        iter(re.findall(rf"^## {name}\n(.*?)\n\n(?=## |[^\n]*\n\nReply with JSON)", prompt, re.M | re.S)), ""
    )


def fields(request):
    """Those of the form that is asked for."""
    return set(request["response_format"]["json_schema"]["schema"]["properties"])


def actor(request):
    return f"skill {skill_of(json.dumps(request['messages']))}"


class Mutator:
    """Adds or drops a word at random, so that only selection can lead to the best text."""

    def __init__(self):
        self.lock, self.asked = threading.Lock(), {}

    def __call__(self, request):
        prompt = request["messages"][-1]["content"]
        with self.lock:
            count = self.asked[prompt] = self.asked.get(prompt, 0) + 1
        if fields(request) == {"note"}:
            return json.dumps({"note": f"note {len(prompt)}"})
        if "reaction" in fields(request):
            turn = len(re.findall(r"^Agent:", prompt, re.M))
            return json.dumps({"reaction": "Hm.", "will_succeed": False, "suggestion": f"Mend turn {turn}."})
        words = set(section(prompt, "Instruction").split()) - {"(none)", "Go."}
        words ^= {random.Random(f"{prompt} {count}").choice([*GOOD, "um", "er"])}
        return json.dumps({"instruction": " ".join(["Go.", *sorted(words)])})


def bag_of_words(texts):
    return [[float(word in text) for word in ("Go", *GOOD, "um", "er")] for text in texts]


@contextmanager
def models(act=actor, write=None):
    """Yields the changes that point a recipe at them, and each one's requests."""
    with (
        endpoint(act, whole=True) as (acting, acts),
        endpoint(write or Mutator(), whole=True) as (writing, writes),
    ):
        changes = {
            "endpoint": {"base_url": acting, "model": "actor", "retries": 0},
            "writer": {"base_url": writing, "model": "writer", "retries": 0},
        }
        yield changes, acts, writes


def run(folder, changes, resume=False, **more):
    recipe = folder.parent / "recipe.toml"
    recipe.write_text(
        '[env]\nname = "support.scripted:Noisy"\n[agent]\ninstruction = "Go."\n'
        "[eval]\ntasks = 60\nvalidation_tasks = 40\n"
    )
    return evolve(
        recipe,
        changes | {key.replace("__", "."): value for key, value in more.items()},
        out=folder,
        resume=resume,
    )


def proposals_of(folder):
    return list(map(json.loads, (folder / "proposals.jsonl").read_text().splitlines()))


def prompts_for(requests, field):
    return [request["messages"][-1]["content"] for request in requests if field in fields(request)]
