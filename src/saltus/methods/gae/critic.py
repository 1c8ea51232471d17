"""PPO's critic: the value of the state before each token."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pydantic import PositiveFloat
from torch import Tensor

from saltus.declarations import declare
from saltus.engine import Engine
from saltus.records import FORCED, Call, Episode
from saltus.signals.for_objectives import ByToken, by_token
from saltus.train.critic import Critic, CriticContext, as_tensor, regress
from saltus.train.learner import Batch


@declare(gives=["value"])
class ValueCritic(Critic):
    """Its loss is half the squared error, or if greater, that of the value held within `clip` of before."""

    def __init__(self, context: CriticContext, clip: PositiveFloat = 0.5) -> None:
        super().__init__(context)
        self.clip = clip

    def score(self, episodes: Sequence[Episode]) -> ByToken:
        return by_token(episodes, lambda calls: self.engine.values(calls)[:, 0])

    def fit(self, batch: Batch, progress: float, seed: int) -> dict[str, float]:
        return self.learner.learn(batch, progress, seed)

    def backward(self, engine: Engine, batch: Batch, progress: float = 0.0) -> dict[str, float]:
        wanted = list(_targets(batch))
        targets = as_tensor(engine, [target for _, own in wanted for target in own])
        old = as_tensor(engine, [call.signals["value"][at] for call, _ in wanted for at in call.scored])

        def losses(values: Tensor, rows: list[int]) -> Tensor:
            held = values[:, 0].clamp(old[rows] - self.clip, old[rows] + self.clip)
            return ((values[:, 0] - targets[rows]) ** 2).maximum((held - targets[rows]) ** 2) / 2

        return regress(engine, [call for call, _ in wanted], losses)


def _targets(batch: Batch) -> Iterator[tuple[Call, list[float]]]:
    """Each call, with only its tokens that have a target left scored."""
    for episode, credit in batch:
        for step, given in zip(episode.steps, credit.value_targets or (), strict=False):
            left = given.tolist()
            for call in step.calls:
                if own := left[: len(call.scored)]:
                    end, left = call.scored[len(own) - 1] + 1, left[len(own) :]
                    yield replace(call, origins=call.origins[:end].ljust(len(call.reply), FORCED)), own
