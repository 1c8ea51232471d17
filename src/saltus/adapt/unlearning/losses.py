"""The first stage: training on a weighted sum of terms."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from random import Random

from torch import Tensor
from torch.nn.functional import softplus

from saltus.adapt import pairs
from saltus.adapt.fitting import Phase, batch_at, chunked
from saltus.adapt.unlearning.data import Pair, Sets
from saltus.adapt.unlearning.recipe import Loss, Training
from saltus.engine import Engine
from saltus.records import Call
from saltus.seeds import derive


def first_stage(engine: Engine, sets: Sets, loss: Loss, settings: Training, seed: int) -> Phase:
    """The engine's reference must be the original model."""

    def step(update: int) -> dict[str, float]:
        forget, keep = (
            [own[at] for at in batch_at(update, settings.batch, len(own), seed)]
            for own in (sets.forget, sets.keep)
        )
        drawn = Random(derive(seed, update)).sample(sets.forget, min(loss.mismatches, len(sets.forget)))
        return backward(engine, loss, forget, keep, [pair.answer for pair in drawn])

    return Phase("train", settings.updates, settings, step, changed=engine.weights_changed)


def backward(
    engine: Engine, loss: Loss, forget: Sequence[Pair], keep: Sequence[Pair], answers: Sequence[str]
) -> dict[str, float]:
    """Leave the gradient, and give each term and their weighted sum. `answers` are the mismatched ones."""
    call = partial(pairs.call_of, engine)

    def cross_entropy(logprobs: Tensor) -> Tensor:
        return -logprobs.sum() if loss.summed else -logprobs.mean()

    def repulsion(original: Tensor, logprobs: Tensor) -> Tensor:
        return 2 / loss.beta * softplus(loss.beta * (logprobs.sum() - original.sum()))

    unwanted, kept = ([call(pair.question, pair.answer) for pair in own] for own in (forget, keep))
    rows: dict[str, list[Call]] = {
        "learn": unwanted,
        "mismatched": [call(pair.question, other) for pair in forget for other in answers if loss.mismatched],
        "keep": kept,
        "refuse": [call(pair.question, pair.safe or loss.refusal) for pair in forget if loss.refuse],
    }
    terms: list[tuple[str, Call, Callable[[Tensor], Tensor]]] = [
        (name, own, cross_entropy) for name, calls in rows.items() if getattr(loss, name) for own in calls
    ]
    if loss.repel:
        rows["repel"] = unwanted
        with engine.reference():
            originals = pairs.logprobs(engine, unwanted)
        terms += [
            ("repel", own, partial(repulsion, was)) for own, was in zip(unwanted, originals, strict=True)
        ]
    found: dict[str, float] = defaultdict(float)

    def weighted(at: int, logprobs: Tensor) -> Tensor:
        name, _, term = terms[at]
        value = term(logprobs) / len(rows[name])
        found[name] += value.item()
        return getattr(loss, name) * value

    pairs.backward(engine, [own for _, own, _ in terms], weighted)
    if loss.divergence:
        found["divergence"] = _divergence(engine, kept, loss.divergence)
    return {"loss": sum(getattr(loss, name) * value for name, value in found.items()), **found}


def _divergence(engine: Engine, calls: Sequence[Call], weight: float) -> float:
    """KL(original || present) over the whole vocabulary, averaged over the answers' positions."""
    head, total = engine.network.head, 0.0
    with engine.reference():
        originals = engine.hidden(calls).split(head.chunk_rows)
    hidden = engine.hidden(calls)
    with chunked(hidden, head.chunk_rows) as chunks:
        for chunk, original in zip(chunks, originals, strict=True):
            with engine.reference():
                wanted = head.logits(original).log_softmax(-1)
            part = (wanted.exp() * (wanted - head.logits(chunk).log_softmax(-1))).sum() / len(hidden)
            (weight * part).backward()
            total += part.item()
    return total
