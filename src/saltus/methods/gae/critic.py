"""The state-value critic, which regresses on the estimator's value targets."""

from collections.abc import Iterator
from dataclasses import replace

from pydantic import PositiveFloat
from torch import Tensor

from saltus.declarations import declare
from saltus.engine import Engine
from saltus.records import FORCED, Call
from saltus.train.critic import Critic, CriticContext
from saltus.train.learner import Batch


@declare(gives=["value"])
class ValueCritic(Critic):
    """The critic values the state before each token, and learns by PPO's clipped value loss.

    That is half the squared error of the value, or if greater, of the value within `clip` of its old one.
    """

    def __init__(self, context: CriticContext, clip: PositiveFloat = 0.5) -> None:
        super().__init__(context)
        self.clip = clip

    def backward(self, engine: Engine, batch: Batch, progress: float = 0.0) -> dict[str, float]:
        calls, rows = [], []
        for call, targets in _calls_with_targets(batch):
            calls.append(call)
            rows += [
                (target, call.signals["value"][t]) for t, target in zip(call.scored, targets, strict=True)
            ]
        return self.regress(calls, rows, self._loss)

    def _loss(self, values: Tensor, rows: Tensor) -> Tensor:
        targets, old_values = rows.T
        clipped = values[:, 0].clamp(old_values - self.clip, old_values + self.clip)
        return ((values[:, 0] - targets) ** 2).maximum((clipped - targets) ** 2) / 2


def _calls_with_targets(batch: Batch) -> Iterator[tuple[Call, list[float]]]:
    """A step may have targets for only its first few tokens. The others are masked."""
    for episode, credit in batch:
        for step, step_targets in zip(episode.steps, credit.value_targets or (), strict=False):
            remaining = step_targets.tolist()
            for call in step.calls:
                targets, remaining = remaining[: len(call.scored)], remaining[len(call.scored) :]
                if targets:
                    origins = call.origins[: call.scored[len(targets) - 1] + 1].ljust(len(call.reply), FORCED)
                    yield replace(call, origins=origins), targets
