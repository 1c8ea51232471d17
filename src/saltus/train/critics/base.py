"""What critics share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from pydantic import NonNegativeInt, PositiveFloat
from safetensors.torch import load_file, save_file
from torch import Tensor

from saltus.engine import Engine
from saltus.engine.scoring import places_of
from saltus.engine.settings import ModelSettings
from saltus.errors import SaltusError
from saltus.records import Call, Episode
from saltus.settings import Table
from saltus.signals import Means
from saltus.train.learner import Batch, Learner
from saltus.train.settings import TrainSettings

SHARED = "shared"


class CriticSettings(Table):
    """The keys of `[critic]` that every kind takes."""

    model: str = SHARED
    learning_rate: PositiveFloat | None = None
    head_start: NonNegativeInt = 0


@dataclass(frozen=True)
class Workshop:
    """What a critic is made from."""

    policy: Engine
    model: ModelSettings
    train: TrainSettings
    settings: CriticSettings
    seed: int
    before_step: Callable[[], None] = lambda: None


class Critic:
    """It lasts for one stage. A subclass's other parameters are settings."""

    signal: ClassVar[str | None]
    """The one that `judge` gives. A critic without one guides sampling instead."""
    outputs: ClassVar[int] = 1
    """Of its value head. With none, it is a language model."""

    def __init__(self, shop: Workshop) -> None:
        self.head_start, name = shop.settings.head_start, shop.settings.model
        if name == SHARED:
            self.engine = shop.policy.sibling(shop.seed)
        else:
            model = shop.model.model_copy(update={"name": name})
            tokenizer = shop.policy.template.tokenizer
            self.engine = Engine.load(
                model,
                shop.policy.settings,
                seed=shop.seed,
                deterministic=shop.policy.deterministic,
                tiny_tokenizer=lambda: tokenizer,
            )
            if self.engine.template.digest != shop.policy.template.digest:
                raise SaltusError(f"critic.model = {name!r} must have the same vocabulary as the policy")
        if self.outputs:
            self.engine.add_value_head(self.outputs, shop.seed)
        rate = shop.settings.learning_rate or shop.train.learning_rate
        settings = shop.train.model_copy(update={"learning_rate": rate})
        self.learner = Learner(self.engine, self, settings, shop.before_step)
        self.remembered: Sequence[Episode] = ()

    @staticmethod
    def check(table: Mapping[str, Any]) -> None:
        """Refuse a `[critic]` whose settings cannot work together, before any model loads."""

    def study(self, played: list[Episode], means: Means) -> dict[str, float]:
        """Learn from episodes as they were played, before anything is judged. Gives metrics."""
        return {}

    def judge(self, episodes: Sequence[Episode]) -> Sequence[Sequence[Any]]:
        """As a signal."""
        raise NotImplementedError

    def fit(self, batch: Batch, progress: float, seed: int) -> dict[str, float]:
        """Learn from their credit. Gives metrics."""
        return {}

    def backward(self, engine: Engine, batch: Batch, progress: float = 0.0) -> dict[str, float]:
        """As an objective, for `learner`."""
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
