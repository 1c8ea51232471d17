"""An environment whose tasks have known fates, and a player at an endpoint that meets them."""

import asyncio
import json
from collections import Counter

from saltus import Task
from saltus.envs import Observation, Outcome

POLICY_FAILS = ("loses", "raises", "hangs", "agent raises", "overflows")
PASSING = ("flaky reset", "flaky step", "flaky judge", "flaky endpoint")
"""Each of these is won, once the machinery has failed twice."""
LASTING = ("down", "reset fails", "judge down", "endpoint down")
tries = Counter()


def is_early(*what):
    tries[what] += 1
    return tries[what] <= 2


class Fated:
    """Two steps. Task n of each of `splits` meets the nth of `fates`, and all others are won."""

    instant = True

    def __init__(self, fates: tuple[str, ...], splits: tuple[str, ...] = ("train", "validation", "test")):
        self.fates, self.splits = fates, splits

    def tasks(self, split):
        fates = self.fates if split in self.splits else ["wins"] * len(self.fates)
        return [Task(f"{split} {n}", {"fate": fate, "id": f"{split} {n}"}) for n, fate in enumerate(fates)]

    def reset(self, task, seed):
        self.id, self.fate, self.started = task.id, task.data["fate"], False
        if self.fate == "reset fails" or (self.fate == "flaky reset" and is_early(self.id)):
            raise ValueError("no such level")
        return Observation(self.id, ["go", "on"])

    async def step(self, action):
        fate = self.fate
        if not self.started:
            self.started = True
            return Observation(f"{self.id}: {fate}", ["go", "on"]), 0.0, False
        if fate == "down" or (fate == "flaky step" and is_early(self.id)):
            raise ConnectionError("the simulator is down")
        if fate == "judge down" or (fate == "flaky judge" and is_early(self.id)):
            return Outcome("?", None, True, unscored="the judge is down")
        if fate == "raises":
            int(action)
        if fate == "hangs":
            await asyncio.sleep(60)
        return "over", float(fate != "loses" and (fate != "wins by going" or action == "go")), True


async def agent(env, model):
    while not env.done:
        seen = env.observation
        reply = await model.chat([{"role": "user", "content": seen.content}], choices=seen.choices)
        if seen.content.endswith("agent raises"):
            json.loads(reply.action)
        await env.step(reply.action)


def player(prompt):
    """For `support.endpoints.endpoint`."""
    if "overflows" in prompt:
        return 400, {}, json.dumps({"error": {"code": "context_length_exceeded"}})
    if "endpoint down" in prompt or ("flaky endpoint" in prompt and is_early(prompt)):
        return 503, {}, "down"
    return "go"
