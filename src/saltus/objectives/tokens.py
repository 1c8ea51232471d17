"""What a loss term is given, and how it says what it needs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from saltus.declarations import Declared, declare
from saltus.records import Episode

SIGNAL = "signals."


def _none() -> Tensor:
    return torch.zeros(0)


@dataclass
class Tokens:
    """The scored tokens of a micro-batch, which holds only whole calls. Each tensor has a value a token."""

    logprobs: Tensor
    old_logprobs: Tensor
    """The sampler's. For a demonstration, the present ones without their gradient."""
    advantages: Tensor
    calls: Tensor
    """Equal for the tokens of one call. A step's calls may fall in different micro-batches."""
    entropies: Tensor
    reference_logprobs: Tensor
    """These two are NaN unless a term `needs` them."""
    clip_scales: Tensor | float = 1.0
    """By how much the estimator wants the clip widened."""
    episodes: Tensor = field(default_factory=_none)
    """The token's episode, as an index into `batch`."""
    turns: Tensor = field(default_factory=_none)
    """Its step's place in that episode."""
    demonstrated: Tensor = field(default_factory=_none)
    signals: Mapping[str, Tensor] = field(default_factory=dict)
    """Those that a term `needs`: the token's own, or else its step's, or else NaN."""
    batch: Sequence[Episode] = ()
    progress: float = 0.0
    """From 0 at the start of the stage to 1 at its end."""
    gradient_norm: Callable[[Tensor], float] | None = None
    """For a term that needs "gradients": the norm of what these losses would add to the weights' gradient."""
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """A term may leave values here. Their mean over tokens is logged."""
    on_policy: Tensor | None = None
    """Where the present weights sampled the token, so that `old_logprobs` differs by rounding alone."""
    rounding: float = 0.0
    """That difference in nats a token, as it was last measured. It is 0 in float32."""

    def by_turn(self, values: Tensor) -> Tensor:
        """Sums, with a row for each episode and a column for each turn. This needs the "batch"."""
        table = values.new_zeros(len(self.batch), max(len(episode.steps) for episode in self.batch))
        return table.index_put((self.episodes, self.turns), values, accumulate=True)


def needs(
    *needed: str, also: Callable[..., Iterable[str]] = lambda **settings: ()
) -> Callable[[Declared], Declared]:
    """Ask for what costs extra. `also` gives more needs, from the term's settings.

    - "entropies", "reference_logprobs", and "signals.NAME" fill in those fields.
    - "batch": all the minibatch's tokens come at once, and the term may return one number, its whole loss.
    - "pairs" and "gradients" go with "batch". The first says that the episodes must have been paired.
    - "observed.images", "observed.text" or "observed.auto": it gets those tokens of prompts, not of replies.
    - "advantage" says that the term is 0 without one, so that such steps can be skipped.
    """
    return declare(needs=lambda settings: {*needed, *also(**settings)})
