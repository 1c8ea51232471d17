"""CSPLADE's adaptation loss, which keeps a causal model's logits from all falling below 0."""

from torch import Tensor


def transformed_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Next-token cross-entropy with log(1 + relu(logits)) in place of the logits, summed over tokens."""
    active = logits.relu()
    # The softmax of a logarithm is a plain ratio.
    normaliser = active.sum(1) + active.shape[1]
    return (normaliser.log() - active.gather(1, targets[:, None])[:, 0].log1p()).sum()
