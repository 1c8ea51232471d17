"""The unlearning loss: a weighted sum of terms, each a part of the kind `unlearn`.

A term is a function of a `Batch`. It returns `Examples`, and its value is then their mean loss; the examples
of all terms share their forward passes. A term that needs more than the answers' log-probabilities returns a
`Backward` instead. A term that trains on the forget set declares that it gives `forgetting`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from saltus import registry
from saltus.adapt import pairs
from saltus.adapt.fitting import Phase, batch_at
from saltus.adapt.unlearning.data import Pair, Sets
from saltus.adapt.unlearning.recipe import FORGETTING, Loss, Training
from saltus.declarations import declare
from saltus.engine import Engine
from saltus.records import Call
from saltus.seeds import derive

Examples = list[tuple[Call, Callable[[Tensor], Tensor]]]
"""Tokenised pairs, each with a function from its answer's log-probabilities to its loss."""
Backward = Callable[[float], float]
"""A function that backpropagates a term times the given weight, and returns the unweighted value."""


@dataclass(frozen=True)
class Batch:
    """The inputs of one update. The engine's reference model is the original."""

    engine: Engine
    settings: Loss
    forget: Sequence[Pair]
    keep: Sequence[Pair]
    forget_set: Sequence[Pair]
    """All the pairs to forget, of which `forget` is a batch."""
    seed: int
    """The seed for whatever a term samples in this update."""

    def cross_entropy(self, targets: Iterable[Pair]) -> Examples:
        """The supervised loss on each pair's answer."""

        def loss(logprobs: Tensor) -> Tensor:
            return -logprobs.sum() if self.settings.summed else -logprobs.mean()

        return [(call, loss) for call in tokenize(self.engine, targets)]


def tokenize(engine: Engine, targets: Iterable[Pair]) -> list[Call]:
    return [pairs.call_of(engine, pair.question, pair.answer) for pair in targets]


@declare(gives=[FORGETTING])
def learn(batch: Batch) -> Examples:
    """Cross-entropy on the answers to forget. A negative weight makes it gradient ascent."""
    return batch.cross_entropy(batch.forget)


def keep(batch: Batch) -> Examples:
    """Cross-entropy on the answers to keep: the retain loss."""
    return batch.cross_entropy(batch.keep)


def training_phase(engine: Engine, sets: Sets, loss: Loss, settings: Training, seed: int) -> Phase:
    """The updates that train the task vector. Each takes one batch to forget and one to keep."""

    def step(update: int) -> dict[str, float]:
        to_forget, to_keep = (
            [dataset[i] for i in batch_at(update, settings.batch, len(dataset), seed)]
            for dataset in (sets.forget, sets.keep)
        )
        return backward(Batch(engine, loss, to_forget, to_keep, sets.forget, derive(seed, update)))

    return Phase("train", settings.updates, settings, step, on_step=engine.weights_changed)


def backward(batch: Batch) -> dict[str, float]:
    """Backpropagate the loss. Returns it, and the unweighted value of each term."""
    weights = batch.settings.weights()
    terms = {name: registry.load("unlearn", name)(batch) for name in weights}
    examples = [
        (name, call, loss) for name, term in terms.items() if not callable(term) for call, loss in term
    ]
    values: dict[str, float] = defaultdict(float)

    def weighted_loss(i: int, logprobs: Tensor) -> Tensor:
        name, _, loss = examples[i]
        value = loss(logprobs) / len(terms[name])
        values[name] += value.item()
        return weights[name] * value

    pairs.backward(batch.engine, [call for _, call, _ in examples], weighted_loss)
    values |= {name: term(weights[name]) for name, term in terms.items() if callable(term)}
    return {"loss": sum(weights[name] * value for name, value in values.items()), **values}
