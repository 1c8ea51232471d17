"""The two terms that SKU adds to task-vector negation."""

from random import Random

from saltus.adapt.fitting import chunked
from saltus.adapt.unlearning.data import Pair
from saltus.adapt.unlearning.losses import Backward, Batch, Examples, tokenize
from saltus.adapt.unlearning.recipe import FORGETTING
from saltus.declarations import declare


@declare(gives=[FORGETTING])
def mismatched(batch: Batch) -> Examples:
    """Random disassociation: cross-entropy on random answers of the forget set, after each of its questions.

    `loss.mismatches` answers are sampled once an update, without replacement.
    """
    count = min(batch.settings.mismatches, len(batch.forget_set))
    others = Random(batch.seed).sample(batch.forget_set, count)
    return batch.cross_entropy(Pair(pair.question, other.answer) for pair in batch.forget for other in others)


def divergence(batch: Batch) -> Backward:
    """Preservation divergence: KL(original || trained) over the vocabulary, on the answers to keep.

    It is averaged over the answers' tokens. Only one chunk of logits is in memory at a time.
    """
    engine, head = batch.engine, batch.engine.network.head
    calls = tokenize(engine, batch.keep)

    def backward(weight: float) -> float:
        with engine.reference():
            reference_chunks = engine.hidden(calls).split(head.chunk_rows)
        hidden, total = engine.hidden(calls), 0.0
        with chunked(hidden, head.chunk_rows) as chunks:
            for chunk, reference_chunk in zip(chunks, reference_chunks, strict=True):
                with engine.reference():
                    reference = head.logits(reference_chunk).log_softmax(-1)
                kl = (reference.exp() * (reference - head.logits(chunk).log_softmax(-1))).sum() / len(hidden)
                (weight * kl).backward()
                total += kl.item()
        return total

    return backward
