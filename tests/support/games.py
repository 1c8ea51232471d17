"""Small environments, and ways to make the model say what a test needs."""

from dataclasses import replace
from importlib.resources import files

import torch

from saltus import Task
from saltus.engine import sampler
from saltus.engine.models.tiny import tiny_tokenizer
from saltus.envs import Observation, Outcome, split_of
from saltus.rollout import Arena, Attempt, RolloutSettings
from support.models import make_engine, random_model


class Talk:
    """Says its lines in turn, whatever the replies, and pays 1 at the end."""

    instructions = "Keep talking."

    def __init__(self, lines=("one", "two", "three"), choices=None):
        self.lines, self.choices = list(lines), choices

    def reset(self, task, seed):
        return Observation(self.lines.pop(0), self.choices)

    def step(self, action):
        if not self.lines:
            return "bye", 1.0, True
        return Observation(self.lines.pop(0), self.choices), 0.0, False


class Recall:
    """Two colours are shown, one a turn. Then the first must be named, which takes the history."""

    COLOURS = ("red", "green", "blue", "black")
    NAMES = ("ann", "bob", "cat", "dan", "eve", "fay", "gus", "hal", "ida", "joe")
    instructions = "Name the first colour."
    instant = True

    def tasks(self, split):
        every = [f"{name} {a} {b}" for name in self.NAMES for a in self.COLOURS for b in self.COLOURS]
        return [Task(words) for words in every if split_of(words) == split]

    def reset(self, task, seed):
        name, self.first, self.second = task.id.split()
        self.asked = False
        return Observation(f"{name} shows {self.first}", ("next", "quit"))

    def step(self, action):
        if self.asked or action != "next":
            return Outcome("over", float(self.asked and action == self.first), terminated=True)
        self.asked = True
        return Outcome(Observation(f"and then {self.second}", self.COLOURS))


def attempts(count=1):
    return [Attempt(Task("task"), seed=0, id=str(member)) for member in range(count)]


def play(engine, env=Talk, count=1, agent=None, teacher=None, **settings):
    arena = Arena(engine, env, settings=RolloutSettings(**{"reply_tokens": 40, **settings}), teacher=teacher)
    return (replace(arena, agent=agent) if agent else arena).play(attempts(count))


def calls_of(*episodes):
    return [call for episode in episodes for step in episode.steps for call in step.calls]


def dictate(monkeypatch, engine, *replies):
    """Make the sampler draw these replies, one for each request. Text gets an end token; ids do not."""
    template = engine.template
    waiting = [
        [*template.encode(reply), template.end_token] if isinstance(reply, str) else list(reply)
        for reply in replies
    ]
    spoken = {}

    def draw(generations, hidden, head):
        table = head.logprobs(hidden, torch.ones(len(hidden)))
        for generation, logprobs in zip(generations, table, strict=True):
            if generation not in spoken:
                spoken[generation] = waiting.pop(0)
            token = spoken[generation].pop(0)
            generation.append(token, float(logprobs[token]))

    monkeypatch.setattr(sampler, "sample_next_tokens", draw)


def trl_template(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_for(template):
    tokenizer = tiny_tokenizer(["one two three thought answer"])
    markers = ["<|im_start|>", "<|im_end|>", "<|eot_id|>"]
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": markers})
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = template
    return tokenizer


def engine_for(template, **changes):
    tokenizer = tokenizer_for(template)
    return make_engine(random_model(**{"vocab_size": len(tokenizer), **changes}), tokenizer=tokenizer)
