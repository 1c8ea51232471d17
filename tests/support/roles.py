"""Very short games for agents with roles, and a model that follows a script."""

import random

from saltus import Task
from saltus.aio import run_sync
from saltus.envs import Observation, Outcome
from saltus.rollout import Attempt, RolloutSettings
from saltus.rollout.episodes import play_one
from saltus.rollout.replies import read_reply
from support.scripted import Nim


class Lookup:
    """Only the page that the question names shows the answer. A guess wins one time in three."""

    instant = True
    PAGES, ANSWERS = ("red", "blue"), ("one", "two", "six")

    def __init__(self, turns: int = 2):
        self.left = turns

    def reset(self, task, seed):
        draw = random.Random(seed)
        self.page, self.answer, self.found = draw.choice(self.PAGES), draw.choice(self.ANSWERS), False
        return self.look(f"find {self.page}")

    def look(self, text):
        return Observation(text, [f"search {p}" for p in self.PAGES] + [f"answer {a}" for a in self.ANSWERS])

    def step(self, action):
        self.left -= 1
        if action.startswith("answer"):
            return Outcome("over", float(action == f"answer {self.answer}"), terminated=True)
        self.found |= (hit := action == f"search {self.page}")
        return Outcome(self.look(f"see {self.answer if hit else 'nothing'}"), truncated=not self.left)

    def expert(self):
        return f"answer {self.answer}" if self.found else f"search {self.page}"


class Echo:
    """Each turn shows a colour, and pays its share for the command that goes with it."""

    instant = True
    COMMANDS = (("red", "go left"), ("blue", "go right"), ("green", "run left"), ("black", "run right"))

    def __init__(self, turns: int = 1):
        self.turns, self.left, self.right = turns, turns, 0

    def reset(self, task, seed):
        self.draw = random.Random(seed)
        return self.look()

    def look(self):
        colour, self.wanted = self.draw.choice(self.COMMANDS)
        return Observation(f"see {colour}", [command for _, command in self.COMMANDS])

    def step(self, action):
        self.left, self.right = self.left - 1, self.right + (right := action == self.wanted)
        return Outcome(self.look(), right / self.turns, not self.left, success=self.right == self.turns)

    def expert(self):
        return self.wanted


class QuickNim(Nim):
    instant = True


class Script:
    """Says its lines in turn, and notes who was asked what."""

    def __init__(self, *lines):
        self.lines, self.asked, self.options = list(lines), [], []

    async def chat(self, messages, choices=None, role="policy", **options):
        line = self.lines.pop(0)
        assert not choices or line in choices, (role, line, choices)
        self.asked.append((role, messages[-1]["content"]))
        self.options.append(options)
        return read_reply(line, None, 0, False)


def perform(agent, env, *lines, group="g", given=None, roles=None, **settings):
    """The episode, and each call's role and last message. With this seed, `Lookup` has two on page blue."""
    script, attempt = Script(*lines), Attempt(Task("task"), 0, "0", group, given=given or {})
    table = RolloutSettings(roles=roles or {})
    episode = run_sync(play_one(attempt, env, table, lambda game: agent(game, script, **settings)))
    assert not episode.error and not script.lines, episode.error
    return episode, script.asked
