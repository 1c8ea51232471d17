"""Terms that give a loss for every scored token."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from saltus.objectives.tokens import Tokens, needs

Span = Literal["token", "turn", "episode"]

ROUNDING_MARGIN = 5
"""A clip is at least this many times the mean rounding error, which is about three standard deviations."""


def _over(tokens: Tokens, values: Tensor, span: Span) -> Tensor:
    """For each token, the sum over its span."""
    if span == "token":
        return values
    sums = tokens.by_turn(values)
    return sums[tokens.episodes, tokens.turns] if span == "turn" else sums.sum(1)[tokens.episodes]


def _clipped_needs(
    span: Span = "token", correct: Span | None = None, calm_above: float | None = None, **others: Any
) -> Iterator[str]:
    if span != "token" or correct not in (None, "token") or calm_above:
        yield "batch"
    if calm_above:
        yield "gradients"
    if correct:
        yield "signals.rescored"


@needs("advantage", also=_clipped_needs)
def clipped(
    tokens: Tokens,
    clip: NonNegativeFloat = 0.2,
    clip_high: NonNegativeFloat | None = None,
    dual_clip: Annotated[float, Field(gt=1)] | None = None,
    span: Span = "token",
    keep_gradient: bool = False,
    correct: Span | None = None,
    correction_cap: PositiveFloat = 2.0,
    calm_above: PositiveFloat | None = None,
) -> Tensor:
    """PPO's surrogate: max(-A r, -A clamp(r, 1 - clip, 1 + clip_high)). The manual has its variants."""
    old = tokens.signals["rescored"] if correct else tokens.old_logprobs
    change = tokens.logprobs - old
    if tokens.on_policy is not None:
        change = torch.where(tokens.on_policy, tokens.logprobs - tokens.logprobs.detach(), change)
    length = _over(tokens, torch.ones_like(old), span)
    if span != "token":
        change = change - change.detach() + _over(tokens, change.detach(), span) / length
    ratio = change.clamp(-20, 20 if span == "token" else 10).exp()
    narrowest = ROUNDING_MARGIN * tokens.rounding * length.rsqrt()
    below, above = (
        narrowest.clamp(min=width * tokens.clip_scales)
        for width in (clip, clip if clip_high is None else clip_high)
    )
    held = ratio.clamp(min=1 - below).clamp(max=1 + above)
    plain, bounded = -tokens.advantages * ratio, -tokens.advantages * held
    tokens.metrics["clipped"] = lost = held != ratio if keep_gradient else bounded > plain
    losses = bounded.detach() * tokens.logprobs if keep_gradient else torch.where(lost, bounded, plain)
    if dual_clip and not keep_gradient:
        tokens.metrics["dual_clipped"] = capped = (tokens.advantages < 0) & (ratio > dual_clip)
        losses, lost = torch.where(capped, -tokens.advantages * dual_clip, losses), lost | capped
    if correct:
        gap = _over(tokens, torch.where(tokens.demonstrated, 0, old - tokens.old_logprobs), correct)
        correction = gap.clamp(-20, 20).exp().clamp(max=correction_cap)
        losses, plain = losses * correction, plain * correction
    if calm_above and tokens.gradient_norm and lost.any():
        losses = losses / max(1.0, tokens.gradient_norm(plain * lost) / calm_above)
    return losses


@needs(also=lambda weighting="advantage", **others: [] if weighting == "exp" else ["advantage"])
def imitation(
    tokens: Tokens,
    weighting: Literal["advantage", "positive", "exp"] = "advantage",
    beta: PositiveFloat = 1.0,
) -> Tensor:
    """Negative log-likelihood, weighted by the advantage A, by max(A, 0), or by exp(A / beta) up to 20."""
    weights = tokens.advantages
    if weighting != "advantage":
        weights = weights.clamp(min=0) if weighting == "positive" else (weights / beta).exp().clamp(max=20)
    return -weights * tokens.logprobs


@needs("reference_logprobs")
def kl(tokens: Tokens, estimator: Literal["k2", "k3"] = "k3") -> Tensor:
    """With d = log p_reference - log p: k3 is exp(d) - d - 1, at most 10, and k2 is d^2 / 2."""
    lead = (tokens.reference_logprobs - tokens.logprobs).clamp(-20, 20)
    tokens.metrics["kl"] = estimate = (
        (lead.expm1() - lead).clamp(max=10) if estimator == "k3" else lead**2 / 2
    )
    return estimate


@needs("entropies")
def entropy(tokens: Tokens) -> Tensor:
    """A bonus for the entropy of the distribution that each token was drawn from."""
    tokens.metrics["entropy"] = tokens.entropies
    return -tokens.entropies
