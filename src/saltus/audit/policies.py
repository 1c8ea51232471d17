"""The policy under audit: a model, or a reference that needs none."""

import asyncio
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import torch

from saltus.aio import run_sync
from saltus.credit import Credit
from saltus.credit.contract import Floats
from saltus.envs import Environment, Observation, Situation
from saltus.errors import SaltusError
from saltus.objectives.objective import Objective, Term
from saltus.objectives.terms import imitation
from saltus.records import SAMPLED, Call, Episode, Task, as_text
from saltus.rollout import Arena, Attempt, Game, RolloutSettings
from saltus.rollout.episodes import play_all, play_one
from saltus.rollout.teachers import TEACHERS
from saltus.seeds import wide

Chances = dict[str, float]
"""Of each choice."""
Gradient = Callable[[Sequence[Credit]], Floats]
"""The sum of advantage * grad log p over a group's steps, as a flat vector, given their credit."""


class Player(Protocol):
    def play(self, attempts: Sequence[Attempt]) -> list[Episode]: ...

    def chances(self, situations: Sequence[Situation], group: Sequence[Episode]) -> list[Chances]:
        """What it does in each situation, provided that it has no memory."""

    def gradient(self, group: Sequence[Episode]) -> Gradient: ...


@dataclass
class Reference:
    """Follows the environment's expert with the chance `skill`, and otherwise takes any choice.

    Its weights are a table of logits, one for each state and action.
    """

    make_env: Callable[[], Environment]
    settings: RolloutSettings
    skill: float
    on_progress: Callable[[int, int], None]
    _offered: dict[str | None, list[Chances]] = field(default_factory=dict)

    def play(self, attempts: Sequence[Attempt]) -> list[Episode]:
        async def play(attempt: Attempt) -> Episode:
            await asyncio.sleep(0)  # An instant environment would give Ctrl-C no other opening.
            return await play_one(attempt, self.make_env, self.settings, self._act)

        return run_sync(play_all(attempts, play, self.settings.concurrency, self.on_progress))

    async def _act(self, game: Game) -> None:
        draw, offered = random.Random(wide(game.attempt.seed, game.attempt.id)), list[Chances]()
        if not game.attempt.fork:
            self._offered[game.attempt.id] = offered
        while not game.done:
            if recorded := game.recorded:
                await game.step(recorded.action)
                continue
            if not game.observation.choices:
                game.abort("error", "the reference policy needs choices at every step; try --policy model")
            expert = await game.ask(str, "expert") if game.host.has("expert") else None
            offered.append(chances := self._mixed(game.observation.choices, expert))
            game.calls.append(_ONE_TOKEN)
            await game.step(draw.choices(list(chances), list(chances.values()))[0])

    def _mixed(self, choices: Sequence[str], expert: str | None) -> Chances:
        skill, distinct = 0 if expert is None else self.skill, dict.fromkeys(choices)
        chances = dict.fromkeys(distinct, (1 - skill) / len(distinct))
        return chances if expert is None else chances | {expert: chances.get(expert, 0) + skill}

    def chances(self, situations: Sequence[Situation], group: Sequence[Episode]) -> list[Chances]:
        chances = [self._mixed(list(situation.moves), situation.expert) for situation in situations]
        by_state = {s.observation.state: own for s, own in zip(situations, chances, strict=True)}
        for episode in group:
            for step, offered in zip(episode.steps, self._offered[episode.id], strict=True):
                if by_state.get(step.state, offered) != offered:
                    raise SaltusError(
                        f"in state {step.state!r}, transitions() gives other moves or another expert than "
                        "the environment's choices and expert() do; mend it, or use --truth sampled"
                    )
        return chances

    def gradient(self, group: Sequence[Episode]) -> Gradient:
        logits: dict[tuple[str, str], int] = {}
        pairs = [pair for e in group for pair in zip(e.steps, self._offered[e.id], strict=True)]
        entries = [
            (row, logits.setdefault((step.state or as_text(step.observation), action), len(logits)), slope)
            for row, (step, chances) in enumerate(pairs)
            for action, chance in chances.items()
            if (slope := (action == step.action) - chance)
        ]
        rows, columns = np.array([entry[:2] for entry in entries], np.intp).reshape(-1, 2).T
        slopes = np.array([entry[2] for entry in entries])
        return lambda credits: np.bincount(
            columns, slopes * np.concatenate(list(map(_weighted, credits)))[rows], len(logits)
        ).astype(np.float64)


_ONE_TOKEN = Call((), (0,), SAMPLED)


def _weighted(credit: Credit) -> Floats:
    return credit.advantages if credit.weights is None else credit.advantages * credit.weights


@dataclass
class Model:
    arena: Arena
    _known: dict[object, float] = field(default_factory=dict)

    def play(self, attempts: Sequence[Attempt]) -> list[Episode]:
        return self.arena.play(attempts)

    def chances(self, situations: Sequence[Situation], group: Sequence[Episode]) -> list[Chances]:
        asked = [
            {move: (group[0].system, s.observation.content, tuple(s.moves), move) for move in s.moves}
            for s in situations
        ]
        if new := list(
            dict.fromkeys(key for keys in asked for key in keys.values() if key not in self._known)
        ):
            # Shown through the agent itself, so that the prompts are those of real play.
            arena = replace(self.arena, make_env=_OneMove, teacher=TEACHERS["expert"])
            shown = arena.play([Attempt(Task("", {"case": key}), 0, "") for key in new])
            calls = [episode.steps[0].calls[0] for episode in shown]
            with torch.no_grad():
                logprobs = arena.engine.score(calls).logprobs.split([len(call.scored) for call in calls])
            self._known.update((key, float(own.sum().exp())) for key, own in zip(new, logprobs, strict=True))
        return [{move: self._known[key] for move, key in keys.items()} for keys in asked]

    def gradient(self, group: Sequence[Episode]) -> Gradient:
        engine, ascent = self.arena.engine, Objective([Term(imitation, -len(group))], "episode_sum")

        def gradient(credits: Sequence[Credit]) -> Floats:
            weights = engine.parameters.values()
            for weight in weights:
                weight.grad = torch.zeros_like(weight)
            ascent.backward(engine, list(zip(group, credits, strict=True)))
            return torch.cat([w.grad.flatten() for w in weights if w.grad is not None]).cpu().numpy()

        return gradient


class _OneMove:
    instant = True

    def reset(self, task: Task, seed: int) -> Observation:
        self.instructions, content, choices, self.move = task.data["case"]
        return Observation(content, choices)

    def expert(self) -> str:
        return self.move

    def step(self, action: str) -> tuple[str, float, bool]:
        return "", 0.0, True
