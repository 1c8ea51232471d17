"""Small batches for selections, signals and sources, and ways to read what they give."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import torch

from saltus import Call, Episode, Step
from saltus.recipe.load import load_recipe
from saltus.signals import Means
from saltus.train.display import Display
from saltus.train.setup import make_arena
from saltus.train.sources.base import plan_groups
from saltus.train.speaking import ledger_in
from saltus.train.stages import make_source
from saltus.train.tasks import TaskOrder

SMALL = {"model.name": "tiny", "deterministic": True, "rollout.tasks": 3, "rollout.group_size": 6}


@cache
def setting(name):
    return make_arena(load_recipe(name, SMALL), Display(False))


def played(name="quiz", judge=None, teacher=None, tasks=3, size=6):
    """Episodes of the untrained model, and means whose judge is a function of a form."""
    arena, every = setting(name)
    train = every.splits["train"]
    episodes = replace(arena, teacher=teacher).play(plan_groups(TaskOrder(train, 0), range(tasks), size, 1))
    scripted = SimpleNamespace(fill=lambda forms: [judge(*form) for form in forms])
    return episodes, Means(arena, scripted, {task.id: task for task in train})


def made(task, *outcomes):
    """A group, from each episode's actions, a letter each, and its reward."""

    def steps(actions, reward):
        for index, action in enumerate(actions, 1):
            call = Call((9,), (ord(action),), "s")
            yield Step("?", action, reward and reward * (index == len(actions)), calls=(call,))

    return [Episode(task, tuple(steps(*outcome))) for outcome in outcomes]


def said(*episodes):
    return ["".join(step.action for step in episode.steps) for episode in episodes]


def pairs_in(selected):
    pairs = list(zip(selected[::2], selected[1::2], strict=True))
    assert pairs and len({episode.group_key for episode in selected}) == len(pairs)
    for pair in pairs:
        assert [episode.metadata["pair"]["side"] for episode in pair] == ["chosen", "rejected"]
    return [(chosen, rejected, chosen.metadata["pair"]["gap"]) for chosen, rejected in pairs]


def summary(selected):
    return [(*said(chosen, rejected), gap) for chosen, rejected, gap in pairs_in(selected)]


def logprobs(means, *calls):
    with torch.no_grad():
        return means.arena.engine.score(calls).logprobs


def text(means, ids):
    return means.arena.engine.template.decode(ids)


def source_of(name, folder, changes=()):
    recipe = load_recipe(name, SMALL | dict(changes))
    return make_source(recipe, *setting("quiz"), folder, ledger_in(folder, recipe))


def no_model():
    """Means for a selection that reads only the episodes."""
    return Means(None, None, {})
