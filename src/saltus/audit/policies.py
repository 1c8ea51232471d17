"""The policy under audit: a model, or a tabular reference policy."""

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

Distribution = dict[str, float]
"""The probability of each choice."""
Gradient = Callable[[Sequence[Credit]], Floats]
"""The sum of advantage * grad log p over a group's steps, as a flat vector, given their credit."""


class AuditedPolicy(Protocol):
    def play(self, attempts: Sequence[Attempt]) -> list[Episode]: ...

    def probabilities(self, situations: Sequence[Situation], group: Sequence[Episode]) -> list[Distribution]:
        """The policy's distribution in each situation, provided that it has no memory."""

    def gradient(self, group: Sequence[Episode]) -> Gradient: ...


@dataclass
class ReferencePolicy:
    """A policy that follows the environment's expert with probability `skill`, and otherwise acts at random.

    Its weights are a table of logits, one for each state and action.
    """

    make_env: Callable[[], Environment]
    settings: RolloutSettings
    skill: float
    on_progress: Callable[[int, int], None]
    _distributions: dict[str | None, list[Distribution]] = field(default_factory=dict)

    def play(self, attempts: Sequence[Attempt]) -> list[Episode]:
        async def play(attempt: Attempt) -> Episode:
            await asyncio.sleep(0)  # An instant environment would give Ctrl-C no other opening.
            return await play_one(attempt, self.make_env, self.settings, self._act)

        return run_sync(play_all(attempts, play, self.settings.concurrency, self.on_progress))

    async def _act(self, game: Game) -> None:
        rng, distributions = random.Random(wide(game.attempt.seed, game.attempt.id)), list[Distribution]()
        if not game.attempt.fork:
            self._distributions[game.attempt.id] = distributions
        while not game.done:
            if recorded := game.recorded:
                await game.step(recorded.action)
                continue
            if not game.observation.choices:
                game.abort("error", "the reference policy needs choices at every step; try --policy model")
            expert = await game.ask(str, "expert") if game.host.has("expert") else None
            probabilities = self._mixture(game.observation.choices, expert)
            distributions.append(probabilities)
            game.calls.append(_ONE_TOKEN)
            await game.step(rng.choices(list(probabilities), list(probabilities.values()))[0])

    def _mixture(self, choices: Sequence[str], expert: str | None) -> Distribution:
        skill, distinct = 0 if expert is None else self.skill, dict.fromkeys(choices)
        probabilities = dict.fromkeys(distinct, (1 - skill) / len(distinct))
        return (
            probabilities
            if expert is None
            else probabilities | {expert: probabilities.get(expert, 0) + skill}
        )

    def probabilities(self, situations: Sequence[Situation], group: Sequence[Episode]) -> list[Distribution]:
        probabilities = [self._mixture(list(situation.moves), situation.expert) for situation in situations]
        by_state = {s.observation.state: row for s, row in zip(situations, probabilities, strict=True)}
        for episode in group:
            for step, played in zip(episode.steps, self._distributions[episode.id], strict=True):
                if by_state.get(step.state, played) != played:
                    raise SaltusError(
                        f"in state {step.state!r}, transitions() gives other moves or another expert than "
                        "the environment's choices and expert() do; mend it, or use --truth sampled"
                    )
        return probabilities

    def gradient(self, group: Sequence[Episode]) -> Gradient:
        logits: dict[tuple[str, str], int] = {}
        pairs = [pair for e in group for pair in zip(e.steps, self._distributions[e.id], strict=True)]
        entries = [
            (
                row,
                logits.setdefault((step.state or as_text(step.observation), action), len(logits)),
                derivative,
            )
            for row, (step, probabilities) in enumerate(pairs)
            for action, probability in probabilities.items()
            if (derivative := (action == step.action) - probability)
        ]
        rows, columns = np.array([entry[:2] for entry in entries], np.intp).reshape(-1, 2).T
        derivatives = np.array([entry[2] for entry in entries])
        return lambda credits: np.bincount(
            columns, derivatives * np.concatenate(list(map(_weighted, credits)))[rows], len(logits)
        ).astype(np.float64)


_ONE_TOKEN = Call((), (0,), SAMPLED)


def _weighted(credit: Credit) -> Floats:
    return credit.advantages if credit.weights is None else credit.advantages * credit.weights


@dataclass
class ModelPolicy:
    """The recipe's language model as the policy under audit."""

    arena: Arena
    _cache: dict[object, float] = field(default_factory=dict)

    def play(self, attempts: Sequence[Attempt]) -> list[Episode]:
        return self.arena.play(attempts)

    def probabilities(self, situations: Sequence[Situation], group: Sequence[Episode]) -> list[Distribution]:
        asked = [
            {move: (group[0].system, s.observation.content, tuple(s.moves), move) for move in s.moves}
            for s in situations
        ]
        new = list(dict.fromkeys(key for keys in asked for key in keys.values() if key not in self._cache))
        if new:
            # Shown through the agent itself, so that the prompts are those of real play.
            arena = replace(self.arena, make_env=_OneMove, teacher=TEACHERS["expert"])
            shown = arena.play([Attempt(Task("", {"case": key}), 0, "") for key in new])
            calls = [episode.steps[0].calls[0] for episode in shown]
            with torch.no_grad():
                logprobs = arena.engine.score(calls).logprobs.split([len(call.scored) for call in calls])
            self._cache.update((key, float(row.sum().exp())) for key, row in zip(new, logprobs, strict=True))
        return [{move: self._cache[key] for move, key in keys.items()} for keys in asked]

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
    """An environment of one step, whose expert takes the action that is to be scored."""

    instant = True

    def reset(self, task: Task, seed: int) -> Observation:
        self.instructions, content, choices, self.move = task.data["case"]
        return Observation(content, choices)

    def expert(self) -> str:
        return self.move

    def step(self, action: str) -> tuple[str, float, bool]:
        return "", 0.0, True
