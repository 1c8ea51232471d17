"""Loss terms. Each gives a loss for every scored token, and knows nothing of batches or models."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Need = Literal["entropies", "reference_logprobs", "advantage"]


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
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """A term may leave values here. Their mean over tokens is logged."""


def needs(*needed: Need) -> Callable[[Function], Function]:
    """Ask for scores that cost extra.

    "advantage" says that the term is 0 without one, so that such steps can be skipped.
    """

    def mark(function: Function) -> Function:
        function.needs = frozenset(needed)  # type: ignore[attr-defined]
        return function

    return mark


@needs("advantage")
def clipped(
    tokens: Tokens,
    clip: NonNegativeFloat = 0.2,
    clip_high: NonNegativeFloat | None = None,
    dual_clip: Annotated[float, Field(gt=1)] | None = None,
) -> Tensor:
    """PPO's surrogate: max(-A r, -A clamp(r, 1 - clip, 1 + clip_high)), with r the importance ratio.

    Where A is negative, the loss is at most -A `dual_clip`.
    """
    ratio = (tokens.logprobs - tokens.old_logprobs).clamp(-20, 20).exp()
    plain = -tokens.advantages * ratio
    below, above = (width * tokens.clip_scales for width in (clip, clip if clip_high is None else clip_high))
    bounded = -tokens.advantages * ratio.clamp(min=1 - below).clamp(max=1 + above)
    tokens.metrics["clipped"] = bounded > plain
    losses = torch.where(bounded > plain, bounded, plain)
    return losses if dual_clip is None else losses.minimum(tokens.advantages.abs() * dual_clip)


@needs("advantage")
def imitation(tokens: Tokens) -> Tensor:
    """Negative log-likelihood, weighted by the advantage, which is 1 in a warm-up."""
    return -tokens.advantages * tokens.logprobs


@needs("reference_logprobs")
def kl(tokens: Tokens) -> Tensor:
    """The k3 estimate of KL(policy || reference): exp(d) - d - 1, with d = log p_reference - log p."""
    lead = (tokens.reference_logprobs - tokens.logprobs).clamp(-20, 20)
    tokens.metrics["kl"] = estimate = (lead.expm1() - lead).clamp(max=10)
    return estimate


@needs("entropies")
def entropy(tokens: Tokens) -> Tensor:
    """A bonus for the entropy of the distribution that each token was drawn from."""
    tokens.metrics["entropy"] = tokens.entropies
    return -tokens.entropies
