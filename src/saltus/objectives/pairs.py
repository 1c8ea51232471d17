"""Terms over pairs: of episodes, or of the turns of one. Each gives one loss, the mean over the pairs."""

from collections import defaultdict

from torch import Tensor

from saltus.objectives.tokens import Tokens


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
