"""Terms over pairs: of episodes, or of the turns of one. Each gives one loss, the mean over the pairs."""

import itertools
import math
from collections import defaultdict
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import softplus

from saltus.objectives.tokens import Tokens, needs

Anchor = Literal["reference", "sampler"]
TurnWeights = Literal["equal", "dmpo", "dmpo_flat", "diatool"]


def _anchor_needs(anchor: Anchor = "reference", **others: Any) -> list[str]:
    return ["reference_logprobs"] if anchor == "reference" else []


def _pairs(tokens: Tokens) -> tuple[Tensor, Tensor, Tensor]:
    """The chosen episodes, the rejected ones, and how much better each chosen one is."""
    sides: dict[object, dict[str, int]] = defaultdict(dict)
    for at in tokens.episodes.unique().tolist():
        if pair := tokens.batch[at].metadata.get("pair"):
            sides[tokens.batch[at].group_key][pair["side"]] = at
    whole = [(own["chosen"], own["rejected"]) for own in sides.values() if len(own) == 2]
    chosen, rejected = tokens.episodes.new_tensor(whole).view(-1, 2).T
    return (
        chosen,
        rejected,
        tokens.logprobs.new_tensor([tokens.batch[at].metadata["pair"]["gap"] for at, _ in whole]),
    )


def _mean(tokens: Tokens, losses: Tensor, leads: Tensor) -> Tensor:
    if len(leads):
        tokens.metrics["preferred"] = (leads > 0).float().mean().expand_as(tokens.logprobs)
    return losses.sum() / max(1, len(losses))


def _per_token(tokens: Tokens, sums: Tensor) -> Tensor:
    return sums / tokens.by_turn(torch.ones_like(tokens.logprobs)).sum(1).clamp(min=1)


def turn_weights(kind: TurnWeights, turns: int, gamma: float) -> list[float]:
    if kind == "equal":
        return [1.0] * turns
    left = [
        (1 - gamma ** (turns - k)) / (1 - gamma**turns) if gamma < 1 else 1 - k / turns for k in range(turns)
    ]
    if kind == "dmpo":
        return [gamma**k * share for k, share in enumerate(left)]
    return left if kind == "dmpo_flat" else [share / sum(left) for share in left]


@needs("batch", "pairs", "reference_logprobs")
def preference(
    tokens: Tokens,
    beta: PositiveFloat = 0.1,
    margin: NonNegativeFloat = 0.0,
    margin_per_gap: NonNegativeFloat = 0.0,
    turns: TurnWeights = "equal",
    gamma: Annotated[float, Field(gt=0, le=1)] = 0.7,
    per_token: bool = False,
    likelihood: NonNegativeFloat = 0.0,
) -> Tensor:
    """DPO: softplus(margin - beta (S_chosen - S_rejected)), with S the turns' weighted log-ratios.

    `likelihood` weighs the chosen episode's mean negative log-likelihood.
    """
    (chosen, rejected, gaps), ratios = (
        _pairs(tokens),
        tokens.by_turn(tokens.logprobs - tokens.reference_logprobs),
    )
    rows = [turn_weights(turns, len(episode.steps), gamma) for episode in tokens.batch]
    scores = (ratios * ratios.new_tensor([row + [0] * (ratios.shape[1] - len(row)) for row in rows])).sum(1)
    scores = _per_token(tokens, scores) if per_token else scores
    leads = scores[chosen] - scores[rejected]
    likely = _per_token(tokens, tokens.by_turn(tokens.logprobs).sum(1))[chosen]
    return _mean(tokens, softplus(margin + margin_per_gap * gaps - beta * leads) - likelihood * likely, leads)


@needs("batch", "pairs")
def odds_ratio(tokens: Tokens, beta: NonNegativeFloat = 0.1) -> Tensor:
    """ORPO: -ln p + beta softplus(logit q - logit p), for the sides' geometric mean probabilities."""
    chosen, rejected, _ = _pairs(tokens)
    means = _per_token(tokens, tokens.by_turn(tokens.logprobs).sum(1))
    held = means.clamp(max=-1e-6)
    odds = held - (-held.expm1()).log()
    leads = odds[chosen] - odds[rejected]
    return _mean(tokens, beta * softplus(-leads) - means[chosen], leads)


@needs("batch", "pairs", also=_anchor_needs)
def regression(
    tokens: Tokens, beta: PositiveFloat = 1.0, scale: PositiveFloat = 1.0, anchor: Anchor = "reference"
) -> Tensor:
    """(beta (D_chosen - D_rejected) - scale gap)^2, with D the log-ratio to the anchor."""
    chosen, rejected, gaps = _pairs(tokens)
    before = tokens.reference_logprobs if anchor == "reference" else tokens.old_logprobs
    ratios = tokens.by_turn(tokens.logprobs - before).sum(1)
    leads = ratios[chosen] - ratios[rejected]
    return _mean(tokens, (beta * leads - scale * gaps) ** 2, leads)


@needs("batch", "reference_logprobs")
def turn_ranking(
    tokens: Tokens, beta: PositiveFloat = 0.05, pairs: PositiveInt = 6, by: str | None = None
) -> Tensor:
    """PGPO: in an episode, a turn with a higher reward, or signal `by`, should have a higher log-ratio."""
    scores = beta * tokens.by_turn(tokens.logprobs - tokens.reference_logprobs)
    counts, known = tokens.by_turn(torch.ones_like(tokens.logprobs)).tolist(), scores.tolist()
    found = []
    for at, episode in enumerate(tokens.batch):
        paid = {
            k: step.signals.get(by) if by else step.reward
            for k, step in enumerate(episode.steps)
            if counts[at][k]
        }
        worth = {k: value for k, value in paid.items() if value is not None and math.isfinite(value)}
        ranks = {k: rank for rank, k in enumerate(sorted(worth, key=lambda k: -known[at][k]), 1)}
        ordered = [(a, b) for a, b in itertools.permutations(worth, 2) if worth[a] > worth[b]]
        for better, worse in sorted(ordered, key=lambda pair: worth[pair[1]] - worth[pair[0]])[:pairs]:
            gain = 2 ** min(worth[better], 100) - 2 ** min(worth[worse], 99)
            swap = abs(1 / math.log1p(ranks[better]) - 1 / math.log1p(ranks[worse]))
            found.append((at, better, worse, min(5, max(0.01, gain * swap))))
    table = scores.new_tensor(found).view(-1, 4)
    owners, betters, worses = table[:, :3].long().T
    leads = scores[owners, betters] - scores[owners, worses]
    return _mean(tokens, table[:, 3] * softplus(-leads), leads)
