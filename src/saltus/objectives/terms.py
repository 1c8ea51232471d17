"""The general loss terms that give a loss for each token. A is the advantage, and r the importance ratio."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from saltus.objectives.tokens import Tokens, needs

DualClip = Annotated[float, Field(gt=1)]
Span = Literal["token", "turn", "episode"]

ROUNDING_MARGIN = 5
"""A clip is at least this many times the mean rounding error, which is about three standard deviations."""


def _span_sums(tokens: Tokens, values: Tensor, span: Span) -> Tensor:
    """Give each token the sum of the values in its span."""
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
    dual_clip: DualClip | None = None,
    span: Span = "token",
    keep_gradient: bool = False,
    correct: Span | None = None,
    correction_cap: PositiveFloat = 2.0,
    calm_above: PositiveFloat | None = None,
) -> Tensor:
    """The clipped surrogate loss is max(-A r, -A clamp(r, 1 - clip, 1 + clip_high)).

    r is 1 on a batch's first optimiser step, so no clip acts unless there are several minibatches or epochs.

    - `clip_high` is `clip` by default. Both are multiplied by the estimator's `clip_scales`.
    - `dual_clip` caps the loss at -A times itself, where A < 0.
    - `span`: r is the geometric mean over it, and each token keeps its own gradient. Ratios over turns or
      episodes stay near 1, so they need a far narrower clip.
    - `keep_gradient` makes the loss -A clamp(r) log p with a constant ratio, and turns `dual_clip` off.
    - `correct` is truncated importance sampling, for a sampler that differs from the trainer. r is taken to
      the trainer's old probability, and the loss is multiplied by that probability's ratio to the sampler's,
      over this span, up to `correction_cap`. It costs one more forward pass.
    - `calm_above` damps the step: the loss is divided by max(1, |C| / calm_above), where C is the gradient
      that clipping removed. It costs one more backward pass.
    """
    old_logprobs = tokens.signals["rescored"] if correct else tokens.old_logprobs
    log_ratio = tokens.logprobs - old_logprobs
    if tokens.on_policy is not None:
        log_ratio = torch.where(tokens.on_policy, tokens.logprobs - tokens.logprobs.detach(), log_ratio)
    length = _span_sums(tokens, torch.ones_like(old_logprobs), span)
    if span != "token":
        log_ratio = log_ratio - log_ratio.detach() + _span_sums(tokens, log_ratio.detach(), span) / length
    ratio = log_ratio.clamp(-20, 20 if span == "token" else 10).exp()
    narrowest = ROUNDING_MARGIN * tokens.rounding * length.rsqrt()
    below = narrowest.clamp(min=clip * tokens.clip_scales)
    above = narrowest.clamp(min=(clip if clip_high is None else clip_high) * tokens.clip_scales)
    clipped_ratio = ratio.clamp(min=1 - below).clamp(max=1 + above)
    unclipped, bounded = -tokens.advantages * ratio, -tokens.advantages * clipped_ratio
    tokens.metrics["clipped"] = is_clipped = clipped_ratio != ratio if keep_gradient else bounded > unclipped
    if keep_gradient:
        losses = bounded.detach() * tokens.logprobs
    else:
        losses = torch.where(is_clipped, bounded, unclipped)
    if dual_clip and not keep_gradient:
        tokens.metrics["dual_clipped"] = is_capped = (tokens.advantages < 0) & (ratio > dual_clip)
        losses = torch.where(is_capped, -tokens.advantages * dual_clip, losses)
        is_clipped = is_clipped | is_capped
    if correct:
        mismatch = torch.where(tokens.demonstrated, 0, old_logprobs - tokens.old_logprobs)
        correction = _span_sums(tokens, mismatch, correct).clamp(-20, 20).exp().clamp(max=correction_cap)
        losses, unclipped = losses * correction, unclipped * correction
    if calm_above and tokens.gradient_norm and is_clipped.any():
        losses = losses / max(1.0, tokens.gradient_norm(unclipped * is_clipped) / calm_above)
    return losses


@needs(also=lambda weighting="advantage", **others: [] if weighting == "exp" else ["advantage"])
def imitation(
    tokens: Tokens,
    weighting: Literal["advantage", "positive", "exp"] = "advantage",
    beta: PositiveFloat = 1.0,
) -> Tensor:
    """The negative log-likelihood is weighted by A, by max(A, 0), or by exp(A / beta) up to 20."""
    weights = tokens.advantages
    if weighting != "advantage":
        weights = weights.clamp(min=0) if weighting == "positive" else (weights / beta).exp().clamp(max=20)
    return -weights * tokens.logprobs


@needs("reference_logprobs")
def kl(tokens: Tokens, estimator: Literal["k2", "k3"] = "k3") -> Tensor:
    """The KL penalty keeps the policy near the reference, which is the policy at the start of the stage.

    With d = log p_reference - log p, the estimator k3 is exp(d) - d - 1, at most 10, and k2 is d^2 / 2.
    """
    log_ratio = (tokens.reference_logprobs - tokens.logprobs).clamp(-20, 20)
    estimate = (log_ratio.expm1() - log_ratio).clamp(max=10) if estimator == "k3" else log_ratio**2 / 2
    tokens.metrics["kl"] = estimate
    return estimate


@needs("entropies")
def entropy(tokens: Tokens) -> Tensor:
    """The entropy bonus is for the distribution that each token was sampled from."""
    tokens.metrics["entropy"] = tokens.entropies
    return -tokens.entropies
