"""The base class of critics, and how a recipe's critic is made."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from saltus.engine import Engine
from saltus.engine.scoring import token_ranges
from saltus.engine.settings import ModelSettings
from saltus.errors import SaltusError
from saltus.recipe.kinds import SHARED, CriticSettings
from saltus.recipe.schema import Recipe, TrainSettings
from saltus.records import Call, Episode
from saltus.seeds import derive
from saltus.signals import Means
from saltus.signals.rescoring import by_token
from saltus.train.learner import Batch, Learner

CRITIC = "critic"
"""A checkpoint keeps the critic's state in a folder of this name."""


@dataclass(frozen=True)
class CriticContext:
    """A critic is made from this: the policy's engine, a seed, and the recipe's tables."""

    policy: Engine
    model: ModelSettings
    train: TrainSettings
    settings: CriticSettings
    seed: int
    before_step: Callable[[], None] = lambda: None


def squared_error(values: Tensor, targets: Tensor) -> Tensor:
    return (values - targets) ** 2


class Critic:
    """A critic is a second adapter, or a second model, that learns to value states or actions for one stage.

    A subclass declares that it gives "value" (of the state before each token), "lead" (the advantage of each
    step) or "guidance". Its parameters after the context are its settings. Each update calls `update`,
    `score` and `fit` in turn. A critic of state values need only define `backward`, with `regress`.
    """

    outputs: ClassVar[int] = 1
    """The value head gives this many numbers at each token. With 0, the critic is a plain language model."""

    def __init__(self, context: CriticContext) -> None:
        self.head_start = context.settings.head_start
        self.engine = _make_engine(context)
        if self.outputs:
            self.engine.add_value_head(self.outputs, context.seed)
        learning_rate = context.settings.learning_rate or context.train.learning_rate
        settings = context.train.model_copy(update={"learning_rate": learning_rate})
        self.learner = Learner(self.engine, self, settings, context.before_step)

    def update(self, played: list[Episode], means: Means) -> dict[str, float]:
        """Learn from the rollouts before they are selected or scored, and return metrics."""
        return {}

    def score(self, episodes: Sequence[Episode]) -> Sequence[Sequence[Any]]:
        """Give each step of each episode a number, or a list with a number for each token of its replies.

        By default, each token gets the value head's first output.
        """
        return by_token(episodes, lambda calls: self.values(calls)[:, 0])

    def fit(self, batch: Batch, progress: float, seed: int) -> dict[str, float]:
        """Learn from (episode, credit) pairs just before the policy does, and return metrics.

        By default, this takes an optimiser step on `backward` for each of the recipe's minibatches.
        """
        return self.learner.learn(batch, progress, seed)

    def backward(self, engine: Engine, batch: Batch, progress: float = 0.0) -> dict[str, float]:
        """Accumulate the gradient on a minibatch of (episode, credit) pairs.

        Return the metrics `loss` and `scored_tokens`, as `regress` does, or none to skip the optimiser step.
        """
        return {}

    @torch.no_grad()
    def values(self, calls: Sequence[Call]) -> Tensor:
        """Return a row of `outputs` numbers for the state before each scored token, without a gradient."""
        return self.engine.values(calls)

    def regress(
        self,
        calls: Sequence[Call],
        targets: Sequence[Any] | Tensor,
        loss: Callable[[Tensor, Tensor], Tensor] = squared_error,
    ) -> dict[str, float]:
        """Accumulate the gradient of the mean `loss` over the calls' scored tokens, and return metrics.

        `targets` has a number or a row for each scored token. `loss(values, targets)` gets those of n tokens,
        and returns a loss for each. With one output and a number a token, both have the shape (n,). Otherwise
        `values` has the shape (n, outputs).
        """
        count = sum(len(call.scored) for call in calls)
        if len(targets) != count:
            raise SaltusError(f"regress needs a target for each of {count} scored tokens, not {len(targets)}")
        if not count:
            return {}
        table = torch.as_tensor(targets, dtype=torch.float32, device=self.engine.network.device)
        is_flat = table.ndim == 1 and self.outputs == 1
        scored = [call for call in calls if call.scored]
        positions, total = token_ranges(scored), 0.0
        for indices, scores in self.engine.micro_batches(scored):
            assert scores.values is not None
            rows = [row for index in indices for row in positions[index]]
            losses = loss(scores.values[:, 0] if is_flat else scores.values, table[rows])
            _check_losses(losses, scores.values)
            share = losses.sum() / count
            share.backward()
            total += share.item()
        return {"loss": total, "scored_tokens": count}

    def needs(self, need: str) -> bool:
        """The learner asks this whether the loss needs "pairs", which minibatches must not split."""
        return False

    def save(self, folder: Path) -> None:
        """Make the folder, and write the weights and the optimiser's state to it."""
        folder.mkdir()
        save_file(self.engine.state_dict(), folder / "weights.safetensors")
        self.learner.save(folder)

    def restore(self, folder: Path) -> None:
        """Read back what `save` wrote."""
        self.engine.load_state_dict(load_file(folder / "weights.safetensors"))
        self.learner.restore(folder)


def _check_losses(losses: Tensor, values: Tensor) -> None:
    if losses.numel() > values.numel():
        raise SaltusError(
            f"a critic's loss must give a number or a row for each of {len(values)} tokens, "
            f"not the shape {tuple(losses.shape)}; its arguments may have been broadcast"
        )
    if not losses.ndim:
        raise SaltusError("a critic's loss must give a number for each token, and not their mean")


def _make_engine(context: CriticContext) -> Engine:
    policy, name = context.policy, context.settings.model
    if name == SHARED:
        return policy.sibling(context.seed)
    engine = Engine.load(
        context.model.model_copy(update={"name": name}),
        policy.settings,
        seed=context.seed,
        deterministic=policy.deterministic,
        tiny_tokenizer=lambda: policy.template.tokenizer,
    )
    if engine.template.digest != policy.template.digest:
        raise SaltusError(f"critic.model = {name!r} must have the same vocabulary as the policy")
    return engine


def make_critic(
    recipe: Recipe, policy: Engine, before_step: Callable[[], None] = lambda: None
) -> Critic | None:
    if not recipe.critic:
        return None
    seed = derive(recipe.seed, "critic")
    context = CriticContext(policy, recipe.model, recipe.train, recipe.critic.common, seed, before_step)
    critic = recipe.critic(context)
    if not isinstance(critic, Critic):
        raise SaltusError(f"{recipe.critic} must be a subclass of saltus.train.Critic")
    return critic
