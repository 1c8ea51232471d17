"""The contract of a loss term: what it is given, and how it declares what it needs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from saltus.declarations import Declared, declare
from saltus.records import Episode

SIGNAL = "signals."


def _empty() -> Tensor:
    return torch.zeros(0)


@dataclass
class Tokens:
    """A term gets the tokens of a micro-batch that the loss mask keeps. Each tensor has a value a token."""

    logprobs: Tensor
    old_logprobs: Tensor
    """The sampler's log-probabilities. For a demonstration, they are `logprobs` without a gradient."""
    advantages: Tensor
    calls: Tensor
    """An id of the token's model call. A call is never split across micro-batches, but a step may be."""
    entropies: Tensor
    reference_logprobs: Tensor
    """This and `entropies` are NaN unless a term `needs` them."""
    clip_scales: Tensor | float = 1.0
    """The factor by which the estimator widens the clip range."""
    episodes: Tensor = field(default_factory=_empty)
    """The token's episode, as an index into `batch`."""
    turns: Tensor = field(default_factory=_empty)
    """The token's step, as an index into that episode's steps."""
    demonstrated: Tensor = field(default_factory=_empty)
    signals: Mapping[str, Tensor] = field(default_factory=dict)
    """The signals that a term `needs`. Each has the token's value, or else its step's, or else NaN."""
    batch: Sequence[Episode] = ()
    progress: float = 0.0
    """This goes from 0 at the start of the stage to 1 at its end."""
    gradient_norm: Callable[[Tensor], float] | None = None
    """A term that needs "gradients" calls this with token losses, to get the norm of their gradient."""
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """A term may leave values here. Their mean over tokens is logged."""
    on_policy: Tensor | None = None
    """This is true where the current weights sampled the token, so that only rounding moves its ratio."""
    rounding: float = 0.0
    """The mean of that rounding error in nats a token, as it was last measured. It is 0 in float32."""

    def by_turn(self, values: Tensor) -> Tensor:
        """Sum token values into a row for each episode and a column for each turn. This needs "batch"."""
        table = values.new_zeros(len(self.batch), max(len(episode.steps) for episode in self.batch))
        return table.index_put((self.episodes, self.turns), values, accumulate=True)


def needs(
    *needed: str, also: Callable[..., Iterable[str]] = lambda **settings: ()
) -> Callable[[Declared], Declared]:
    """Decorate a loss term to ask for what costs extra. `also` gives more needs, from the term's settings.

    - "entropies", "reference_logprobs" and "signals.NAME" fill in those fields of `Tokens`.
    - "batch": the term gets the whole minibatch at once, and may return its whole loss as one number.
    - "pairs" and "gradients" go with "batch". The first says that a selection must have paired the episodes.
    - "observed.images", "observed.text" or "observed.auto": the term gets those tokens of the prompts.
    - "advantage" says that the term is 0 where the advantage is, so that such steps can be skipped.
    """
    return declare(needs=lambda settings: {*needed, *also(**settings)})
