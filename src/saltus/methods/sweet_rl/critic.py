"""SWEET-RL's critic is a language model that sees privileged information, and learns by DPO."""

import json
from collections.abc import Sequence
from functools import partial

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from saltus.credit import Credit
from saltus.declarations import declare
from saltus.engine import Engine
from saltus.engine.chat.prompt_hints import with_hint
from saltus.errors import SaltusError
from saltus.methods.dpo.loss import preference
from saltus.methods.dpo.selection import extreme_pairs
from saltus.objectives.objective import Objective, Term
from saltus.recipe.schema import Recipe
from saltus.records import Episode
from saltus.rollout.played import map_calls
from saltus.selection import paired
from saltus.signals import Means
from saltus.signals.rescoring import mean_logprobs
from saltus.train.critic import Critic, CriticContext
from saltus.train.learner import Batch


def _check(recipe: Recipe) -> None:
    if not (recipe.critic.common.head_start or recipe.critic.settings["learns_on"]):
        raise SaltusError("the critic sweet would never learn; set critic.head_start or critic.learns_on")


@declare(gives=["lead"], check=_check)
class SweetCritic(Critic):
    """An action's advantage is its mean log ratio to the reference, with privileged information in view.

    `knows` is the key of that information in the environment's `details()`. The critic learns from up to
    `pairs` pairs of each group. It is frozen after its head start, unless `learns_on` is set.
    """

    outputs = 0

    def __init__(
        self,
        context: CriticContext,
        knows: str = "answer",
        beta: PositiveFloat = 0.1,
        pairs: PositiveInt = 4,
        learns_on: bool = False,
    ) -> None:
        super().__init__(context)
        self.knows, self.pairs, self.learns_on = knows, pairs, learns_on
        self.objective = Objective([Term(preference, 1.0, {"beta": beta, "per_token": True})])
        self.engine.keep_reference()

    def _privileged(self, episode: Episode) -> Episode:
        fact = episode.metadata.get(self.knows)
        if fact is None:
            raise SaltusError(
                f"the task {episode.task_id!r} has no detail {self.knows!r} to show the critic; "
                "return one from the environment's details(), or name another key in critic.knows"
            )
        hint = f"{self.knows}: {fact if isinstance(fact, str) else json.dumps(fact, ensure_ascii=False)}"
        return map_calls(episode, partial(with_hint, self.engine.template, hint=hint))

    def update(self, played: list[Episode], means: Means) -> dict[str, float]:
        if means.update > self.head_start and not self.learns_on:
            return {}
        episodes = paired(extreme_pairs(list(map(self._privileged, played)), self.pairs))
        batch = [(episode, Credit(np.ones(len(episode.steps)))) for episode in episodes]
        return self.learner.learn(batch, 0, means.update)

    def fit(self, batch: Batch, progress: float, seed: int) -> dict[str, float]:
        """The policy's batch holds the critic's own rankings, so there is nothing to learn from it."""
        return {}

    def backward(self, engine: Engine, batch: Batch, progress: float = 0.0) -> dict[str, float]:
        return self.objective.backward(engine, batch)

    def needs(self, need: str) -> bool:
        return self.objective.needs(need)

    def score(self, episodes: Sequence[Episode]) -> list[list[float]]:
        replies = [step.calls for episode in map(self._privileged, episodes) for step in episode.steps]
        logprobs = mean_logprobs(self.engine, replies)
        with self.engine.reference():
            advantages = iter((logprobs - mean_logprobs(self.engine, replies)).tolist())
        return [[next(advantages) for _ in episode.steps] for episode in episodes]
