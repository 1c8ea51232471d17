"""The base class of critics, and the regression loss that they share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from saltus.engine import Engine
from saltus.engine.scoring import places_of
from saltus.engine.settings import ModelSettings
from saltus.errors import SaltusError
from saltus.recipe.kinds import SHARED, CriticSettings
from saltus.recipe.schema import Recipe, TrainSettings
from saltus.records import Call, Episode
from saltus.seeds import derive
from saltus.signals import Means
from saltus.train.learner import Batch, Learner

CRITIC = "critic"
"""The folder of a critic's state, within a checkpoint."""


@dataclass(frozen=True)
class CriticContext:
    """What a critic is made from."""

    policy: Engine
    model: ModelSettings
    train: TrainSettings
    settings: CriticSettings
    seed: int
    before_step: Callable[[], None] = lambda: None


class Critic:
    """A second model, or a second adapter, that learns what states and actions are worth.

    It lasts for one stage. A subclass declares that it gives "value", "lead" or "guidance", and its
    parameters after the context are its settings. In each update, `update`, `score` and `fit` run in turn.
    """

    outputs: ClassVar[int] = 1
    """How many numbers its value head gives at each token. With none, it is a language model."""

    def __init__(self, context: CriticContext) -> None:
        self.head_start, name = context.settings.head_start, context.settings.model
        if name == SHARED:
            self.engine = context.policy.sibling(context.seed)
        else:
            model = context.model.model_copy(update={"name": name})
            tokenizer = context.policy.template.tokenizer
            self.engine = Engine.load(
                model,
                context.policy.settings,
                seed=context.seed,
                deterministic=context.policy.deterministic,
                tiny_tokenizer=lambda: tokenizer,
            )
            if self.engine.template.digest != context.policy.template.digest:
                raise SaltusError(f"critic.model = {name!r} must have the same vocabulary as the policy")
        if self.outputs:
            self.engine.add_value_head(self.outputs, context.seed)
        rate = context.settings.learning_rate or context.train.learning_rate
        settings = context.train.model_copy(update={"learning_rate": rate})
        self.learner = Learner(self.engine, self, settings, context.before_step)

    def update(self, played: list[Episode], means: Means) -> dict[str, float]:
        """Learn from episodes as they were played, before anything is judged. Gives metrics."""
        return {}

    def score(self, episodes: Sequence[Episode]) -> Sequence[Sequence[Any]]:
        """For each episode, a number for each step, or a list with one for each token of its replies."""
        raise NotImplementedError

    def fit(self, batch: Batch, progress: float, seed: int) -> dict[str, float]:
        """Learn from episodes with their credit, before the policy does. Gives metrics."""
        return {}

    def backward(self, engine: Engine, batch: Batch, progress: float = 0.0) -> dict[str, float]:
        """Add the gradient of the critic's loss, when `self.learner` asks. Gives `loss` among its metrics."""
        raise NotImplementedError

    def needs(self, need: str) -> bool:
        return False

    def save(self, folder: Path) -> None:
        folder.mkdir()
        save_file(self.engine.trained(), folder / "weights.safetensors")
        self.learner.save(folder)

    def restore(self, folder: Path) -> None:
        self.engine.take(load_file(folder / "weights.safetensors"))
        self.learner.restore(folder)


def make_critic(
    recipe: Recipe, policy: Engine, before_step: Callable[[], None] = lambda: None
) -> Critic | None:
    if not recipe.critic:
        return None
    seed = derive(recipe.seed, "critic")
    critic = recipe.critic(
        CriticContext(policy, recipe.model, recipe.train, recipe.critic.common, seed, before_step)
    )
    if not isinstance(critic, Critic):
        raise SaltusError(f"{recipe.critic} must be a subclass of saltus.train.Critic")
    return critic


def regress(
    engine: Engine, calls: Sequence[Call], losses: Callable[[Tensor, list[int]], Tensor]
) -> dict[str, float]:
    """Add the gradient of the mean loss of the calls' scored tokens, given their values and places."""
    places, total = places_of(calls), 0.0
    for indices, scores in engine.micro_batches(calls) if calls else ():
        assert scores.values is not None
        part = (
            losses(scores.values, [place for index in indices for place in places[index]]).sum()
            / places[-1].stop
        )
        part.backward()
        total += part.item()
    return {"loss": total, "scored_tokens": places[-1].stop} if calls else {}


def as_tensor(engine: Engine, numbers: Any) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float32, device=engine.network.device)
