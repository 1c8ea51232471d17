"""DOOR's two objectives: learning to refuse, and unlearning the unwanted answer."""

from functools import partial

from torch import Tensor
from torch.nn.functional import softplus

from saltus.adapt import pairs
from saltus.adapt.unlearning.data import Pair
from saltus.adapt.unlearning.losses import Batch, Examples, tokenize
from saltus.adapt.unlearning.recipe import FORGETTING
from saltus.declarations import declare


@declare(gives=[FORGETTING])
def refuse(batch: Batch) -> Examples:
    """Cross-entropy on a refusal of each question to forget: its `safe` reply, or else `loss.refusal`."""
    refusals = (Pair(pair.question, pair.safe or batch.settings.refusal) for pair in batch.forget)
    return batch.cross_entropy(refusals)


@declare(gives=[FORGETTING])
def repel(batch: Batch) -> Examples:
    """Negative preference optimisation (NPO) on the answers to forget: (2 / β) softplus(β D).

    D is the log ratio of the answer's probability to that under the original model, and β is `loss.beta`.
    """
    beta, calls = batch.settings.beta, tokenize(batch.engine, batch.forget)
    with batch.engine.reference():
        references = pairs.logprobs(batch.engine, calls)

    def loss(reference: Tensor, logprobs: Tensor) -> Tensor:
        return 2 / beta * softplus(beta * (logprobs.sum() - reference.sum()))

    return [(call, partial(loss, reference)) for call, reference in zip(calls, references, strict=True)]
