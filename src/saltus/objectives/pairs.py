"""What losses over pairs share. Such a term returns one number, whatever `objective.aggregation` says."""

from collections import defaultdict
from typing import Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor

from saltus.objectives.tokens import Tokens, needs


def episode_pairs(tokens: Tokens) -> tuple[Tensor, Tensor, Tensor]:
    """Return the indices of the chosen episodes, those of the rejected ones, and each pair's gap."""
    groups: dict[object, dict[str, int]] = defaultdict(dict)
    for i in tokens.episodes.unique().tolist():
        if pair := tokens.batch[i].metadata.get("pair"):
            groups[tokens.batch[i].group_key][pair["side"]] = i
    pairs = [(sides["chosen"], sides["rejected"]) for sides in groups.values() if len(sides) == 2]
    chosen, rejected = tokens.episodes.new_tensor(pairs).view(-1, 2).T
    gaps = [tokens.batch[i].metadata["pair"]["gap"] for i, _ in pairs]
    return chosen, rejected, tokens.logprobs.new_tensor(gaps)


def length_normalised(tokens: Tokens, sums: Tensor) -> Tensor:
    """Divide a number for each episode by that episode's count of scored tokens."""
    return sums / tokens.by_turn(torch.ones_like(tokens.logprobs)).sum(1).clamp(min=1)


def mean_over_pairs(tokens: Tokens, losses: Tensor, margins: Tensor) -> Tensor:
    """Return the mean loss, or 0 with no pair. The share of positive margins is logged as `preferred`."""
    if len(margins):
        tokens.metrics["preferred"] = (margins > 0).float().mean().expand_as(tokens.logprobs)
    return losses.sum() / max(1, len(losses))


@needs("batch", "pairs", also=lambda anchor="reference", **_: ["reference_logprobs"] * (anchor != "sampler"))
def regression(
    tokens: Tokens,
    beta: PositiveFloat = 1.0,
    scale: PositiveFloat = 1.0,
    anchor: Literal["reference", "sampler"] = "reference",
) -> Tensor:
    """The loss is (beta (D_chosen - D_rejected) - scale gap)^2, where D is an episode's log ratio.

    `anchor` is the ratio's denominator: the reference policy, or the policy that sampled the batch.
    """
    chosen, rejected, gaps = episode_pairs(tokens)
    anchor_logprobs = tokens.reference_logprobs if anchor == "reference" else tokens.old_logprobs
    log_ratios = tokens.by_turn(tokens.logprobs - anchor_logprobs).sum(1)
    margins = log_ratios[chosen] - log_ratios[rejected]
    return mean_over_pairs(tokens, (beta * margins - scale * gaps) ** 2, margins)
