"""INSPO's source: a population of instructions that evolves while the policy trains."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from saltus.credit import Assignment
from saltus.declarations import declare
from saltus.evolve.lab import episode_scores
from saltus.evolve.prompts import INSTRUCTION_USED, REWRITE, Rewrite, build_prompt
from saltus.records import Episode
from saltus.rollout import Attempt
from saltus.rollout.cut_offs import with_cut_off_penalty
from saltus.rollout.played import reward_of, with_metadata
from saltus.rollout.prompting import INSTRUCTION
from saltus.seeds import derive
from saltus.train.held_out import attempts_at
from saltus.train.sources.base import NO_REPLAY, Memory, Metrics, Source, count_update, play_extra_round

FAILURES_ADDED, FAILURES_KEPT, FAILURES_SHOWN = 4, 32, 2
"""How many failed episodes an update adds to the buffer, the buffer keeps, and one prompt shows."""


class Population:
    """Instructions, each weighted by the mean of its last `window` rewards."""

    def __init__(self, rewards: Mapping[str, list[float]], window: int) -> None:
        self.rewards, self.window = dict(rewards), window

    def weight(self, text: str) -> float:
        return fmean(self.rewards[text] or [0.0])

    def record(self, text: str, reward: float) -> None:
        self.rewards[text] = [*self.rewards.get(text, []), reward][-self.window :]

    def ranked(self) -> list[str]:
        return sorted(self.rewards, key=lambda text: -self.weight(text))

    def sample(self, temperature: float, rng: Random) -> str:
        texts = self.ranked()
        top = self.weight(texts[0])
        return rng.choices(texts, [math.exp((self.weight(text) - top) / temperature) for text in texts])[0]

    def halve(self) -> None:
        best = self.ranked()[: math.ceil(len(self.rewards) / 2)]
        self.rewards = {text: self.rewards[text] for text in best}


@declare(needs=["environment", "writer"], prevents=NO_REPLAY)
@dataclass
class Instructions(Source):
    """Plays each group under one of `size` instructions, sampled by a softmax at `temperature`.

    An instruction's weight is its mean reward in its last `window` updates. Every `prune_every` updates the
    worse half is dropped. Every `evolve_every`, the writer makes `proposals`, and the best on `proxy_tasks`
    validation tasks refill the population.
    """

    size: Annotated[int, Field(ge=2)] = 7
    temperature: PositiveFloat = 0.2
    window: PositiveInt = 5
    prune_every: PositiveInt = 5
    evolve_every: PositiveInt = 15
    proposals: PositiveInt = 8
    proxy_tasks: PositiveInt = 16

    def __post_init__(self) -> None:
        self.proxy = attempts_at(self.supplies.tasks.validation(self.proxy_tasks))

    def _population(self, memory: Memory) -> Population:
        return Population(memory.get("population") or {self.supplies.instruction: []}, self.window)

    def attempts(self, update: int, memory: Memory) -> list[Attempt]:
        population, seed = self._population(memory), self.supplies.order.seed
        return [
            replace(
                a, given={INSTRUCTION: population.sample(self.temperature, Random(derive(seed, a.group)))}
            )
            for a in super().attempts(update, memory)
        ]

    def next_batch(self, update: int, memory: Memory) -> list[Episode]:
        attempts = self.attempts(update, memory)
        return _labelled(attempts, self.supplies.arena.play(attempts))

    def observe(self, update: int, episodes: list[Episode], credit: Assignment, memory: Memory) -> Metrics:
        population, writer = self._population(memory), self.supplies.writer
        for text, reward in _mean_rewards(episodes).items():
            population.record(text, reward)
        failures = sorted((e for e in episodes if not (e.success or e.broken)), key=reward_of)
        new = list(dict.fromkeys(map(writer.excerpt, failures)))[:FAILURES_ADDED]
        memory["failures"] = [*memory.get("failures", []), *new][-FAILURES_KEPT:]
        stage_updates = count_update(memory)
        if stage_updates % self.prune_every == 0:
            population.halve()
        metrics: dict[str, float] = {}
        if (stage_updates == 1 or stage_updates % self.evolve_every == 0) and len(
            population.rewards
        ) < self.size:
            metrics = self._refill(update, population, memory["failures"])
        memory["population"] = population.rewards
        return metrics | {"instructions": len(population.rewards)}

    def _refill(self, update: int, population: Population, failures: list[str]) -> dict[str, float]:
        rng, writer = Random(derive(self.supplies.order.seed, update)), self.supplies.writer
        prompts = [
            build_prompt(
                REWRITE,
                Failed_episodes=rng.sample(failures, min(FAILURES_SHOWN, len(failures))),
                Instruction=population.sample(self.temperature, rng),
            )
            for _ in range(self.proposals if failures else 0)
        ]
        written = writer.write_within_budget(prompts, Rewrite, update)
        texts = dict.fromkeys(reply.instruction for reply in written if reply)
        trials = [
            replace(attempt, id=f"{update}.trial {number}.{attempt.id}", given={INSTRUCTION: text})
            for number, text in enumerate(text for text in texts if text not in population.rewards)
            for attempt in self.proxy
        ]
        means = _mean_rewards(_labelled(trials, play_extra_round(self.supplies.arena, trials)))
        for text in sorted(means, key=lambda text: -means[text])[: self.size - len(population.rewards)]:
            population.record(text, means[text])
        return {"replays": len(trials), "proposals": len(written), "invalid_proposals": written.count(None)}

    def held_out(self, attempts: Sequence[Attempt], memory: Memory) -> Sequence[Attempt]:
        best = self._population(memory).ranked()[0]
        return [replace(attempt, given={INSTRUCTION: best}) for attempt in attempts]


def _labelled(attempts: list[Attempt], episodes: list[Episode]) -> list[Episode]:
    return [
        with_metadata(e, {INSTRUCTION_USED: a.given[INSTRUCTION]})
        for a, e in zip(attempts, episodes, strict=True)
    ]


def _mean_rewards(episodes: list[Episode]) -> dict[str, float]:
    rewards = defaultdict(list)
    for episode, score in zip(episodes, episode_scores(with_cut_off_penalty(episodes)), strict=True):
        if score is not None:
            rewards[episode.metadata[INSTRUCTION_USED]].append(score)
    return {text: fmean(values) for text, values in rewards.items()}
