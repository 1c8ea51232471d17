"""IVO's critic: it learns the return that follows each token, and steers the sampling of a frozen policy."""

from dataclasses import replace

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from saltus.credit import steps
from saltus.credit.contract import Fraction
from saltus.declarations import declare
from saltus.engine import Engine
from saltus.engine.guidance import Guide
from saltus.errors import SaltusError
from saltus.recipe.checks import GUIDANCE
from saltus.recipe.environments import LOG
from saltus.recipe.schema import Recipe
from saltus.records import Call
from saltus.train.critic import Critic, CriticContext, as_tensor, regress
from saltus.train.learner import Batch


def _check(recipe: Recipe) -> None:
    if recipe.env.name == LOG:
        raise SaltusError("the critic ivo steers sampling, and a log cannot be played")


@declare(gives=[GUIDANCE], needs=["local_model"], check=_check)
class IvoCritic(Critic):
    """Each update's episodes are sampled under the values so far."""

    def __init__(
        self,
        context: CriticContext,
        beta: NonNegativeFloat = 1.0,
        top_k: PositiveInt = 20,
        beams: PositiveInt | None = None,
        block: PositiveInt = 4,
        gamma: Fraction = 1.0,
    ) -> None:
        super().__init__(context)
        self.gamma = gamma
        context.policy.guide = Guide(
            lambda ids: self.engine.values_after(ids)[:, 0], beta, top_k, beams, block
        )

    def fit(self, batch: Batch, progress: float, seed: int) -> dict[str, float]:
        return self.learner.learn([pair for pair in batch if pair[0].reward is not None], progress, seed)

    def backward(self, engine: Engine, batch: Batch, progress: float = 0.0) -> dict[str, float]:
        episodes, calls, targets = [episode for episode, _ in batch], [], []
        returns = steps.returns(episodes, self.gamma)[0] if episodes else np.zeros(0)
        for step, paid in zip((step for episode in episodes for step in episode.steps), returns, strict=True):
            calls += (shifted := [_after_each(call) for call in step.calls if call.scored])
            targets += [paid] * sum(len(call.scored) for call in shifted)
        wanted = as_tensor(engine, targets)
        return regress(engine, calls, lambda values, rows: (values[:, 0] - wanted[rows]) ** 2)


def _after_each(call: Call) -> Call:
    """A value is read before a token, so this scores the token after each decision, and one after the end."""
    origins = call.origins[:-1] + call.origins[call.scored[0]]
    return replace(call, prompt=call.prompt + call.reply[:1], reply=(*call.reply[1:], 0), origins=origins)
