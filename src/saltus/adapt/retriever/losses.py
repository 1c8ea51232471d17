"""The two phases that make a causal model a sparse retriever."""

import itertools
import logging
import math
from collections.abc import Callable, Sequence
from functools import cache
from random import Random

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from saltus.adapt.fitting import Phase, batch_at, chunked
from saltus.adapt.retriever.recipe import Adaptation, Contrast
from saltus.errors import SaltusError
from saltus.records import Ids
from saltus.retrieval.beir import Collection
from saltus.retrieval.encoder import Encoder
from saltus.retrieval.index import Hit
from saltus.seeds import derive

log = logging.getLogger("saltus")


def adaptation(encoder: Encoder, texts: Sequence[str], settings: Adaptation, seed: int) -> Phase:
    """Next-token prediction, from the logits and from their transform, with the causal mask."""
    encoder.check_length(settings.length or 0, "adaptation.length")
    texts = [text for text in texts if text.strip()]
    if settings.updates and not texts:
        raise SaltusError("every document for adaptation is blank; look at data.text or the corpus")

    @cache
    def packed(length: int) -> np.ndarray:
        """Only as much of the text as the phase reads."""
        wanted, pieces = settings.updates * settings.rows * length, []
        for text in Random(seed).sample(texts, len(texts)):
            pieces.append(np.array(encoder.row(encoder.tokenize([text])[0]), np.int32))
            if (wanted := wanted - len(pieces[-1])) < 0:
                break
        return np.concatenate(pieces)[1:]

    def draw(update: int) -> list[Ids]:
        if length := settings.length:
            places = batch_at(update, settings.rows, math.ceil(len(packed(length)) / length), seed)
            return [tuple(packed(length)[at * length : (at + 1) * length].tolist()) for at in places]
        chosen = [texts[at] for at in batch_at(update, settings.rows, len(texts), seed)]
        return encoder.tokenize(chosen, encoder.settings.document_tokens, "encoder.document_tokens")

    def backward(update: int) -> dict[str, float]:
        batch, head = draw(update), encoder.network.head
        count, sums = sum(map(len, batch)), torch.zeros(3)
        for part in encoder.batches(batch):
            hidden = torch.cat([own[:-1] for own in encoder.states(list(map(encoder.row, part)))])
            targets = encoder.network.tensor(list(itertools.chain(*part)))
            with chunked(hidden, head.chunk_rows) as chunks:
                for chunk, wanted in zip(chunks, targets.split(head.chunk_rows), strict=True):
                    plain, transformed, terms = next_token_losses(head.logits(chunk), wanted)
                    ((plain + settings.weight * transformed) / count).backward()
                    sums += torch.stack([plain, transformed, terms]).detach().cpu()
        means = dict(zip(("plain", "transformed", "terms"), (sums / count).tolist(), strict=True))
        return {"loss": means["plain"] + settings.weight * means["transformed"], **means}

    return Phase("adaptation", settings.updates, settings, backward, ("loss", "terms"))


def next_token_losses(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Summed over rows: the cross-entropy of H, that of log(1 + relu(H)), and the count of H above 0."""
    active = logits.relu()
    # The softmax of a logarithm is a plain ratio.
    transformed = (active.sum(1) + active.shape[1]).log() - active.gather(1, targets[:, None])[:, 0].log1p()
    return cross_entropy(logits, targets, reduction="sum"), transformed.sum(), active.count_nonzero().float()


def flops(vectors: Tensor) -> Tensor:
    return vectors.mean(0).square().sum()


def contrast(
    encoder: Encoder,
    data: Collection,
    mine: Callable[[str, int], Sequence[Hit]],
    settings: Contrast,
    seed: int,
) -> Phase:
    """InfoNCE over the documents of a batch, with the FLOPS regulariser. `mine` ranks for a query's id."""
    positives = {
        query: found
        for query, grades in data.judgements.items()
        if (found := [name for name, grade in grades.items() if grade > 0 and name in data.corpus])
    }
    if not (names := list(positives)):
        raise SaltusError("no query has a document with a score above 0; look at data.split and its qrels")
    if left_out := len(data.judgements) - len(names):
        log.warning("%d queries have no relevant document, and are not trained on", left_out)
    epochs = math.ceil(settings.epochs * math.ceil(len(names) / settings.queries))
    updates = epochs if settings.updates is None else settings.updates

    @cache
    def wrong(query: str) -> list[str]:
        found = mine(query, settings.depth + len(positives[query]))
        return [hit.id for hit in found if hit.id not in positives[query]][: settings.depth]

    def backward(update: int) -> dict[str, float]:
        queries = [names[at] for at in batch_at(update, settings.queries, len(names), seed)]
        draw = Random(derive(seed, update))
        right = [draw.choice(positives[query]) for query in queries]
        pools = map(wrong, queries if settings.negatives else ())
        hard = [name for pool in pools for name in draw.sample(pool, min(settings.negatives, len(pool)))]
        documents, limits = list(dict.fromkeys(right + hard)), encoder.settings
        texts = [
            *encoder.tokenize(
                [data.queries[q] for q in queries], limits.query_tokens, "encoder.query_tokens"
            ),
            *encoder.tokenize(
                [data.corpus[name] for name in documents], limits.document_tokens, "encoder.document_tokens"
            ),
        ]
        # A batch too large for one pass is encoded twice: for the loss, and then in parts for its gradient.
        parts = list(encoder.batches(texts))
        with torch.set_grad_enabled(len(parts) == 1):
            vectors = torch.cat(list(map(encoder.weights, parts)))
        asked, offered = vectors.requires_grad_().split([len(queries), len(documents)])
        if not (asked.any() and offered.any()):
            raise SaltusError(
                f"the encoder has collapsed: at update {update + 1} of [train], all weights of the "
                f"{'documents' if asked.any() else 'queries'} are 0 and no gradient is left; raise "
                "adaptation.updates or any encoder.margin, or lower train.learning_rate, "
                "train.query_flops and train.document_flops"
            )
        targets = encoder.network.tensor(list(map(documents.index, right)))
        also_right = [
            [name != own and name in positives[query] for name in documents]
            for query, own in zip(queries, right, strict=True)
        ]
        scores = (asked @ offered.T).masked_fill(torch.tensor(also_right, device=asked.device), -torch.inf)
        ranking = cross_entropy(scores / settings.temperature, targets)
        ramp = min(1.0, (update + 1) / max(1.0, settings.ramp * updates)) ** 2
        penalty = ramp * (settings.query_flops * flops(asked) + settings.document_flops * flops(offered))
        (ranking + penalty).backward()
        if len(parts) > 1 and vectors.grad is not None:
            for part, grad in zip(parts, vectors.grad.split(list(map(len, parts))), strict=True):
                if (again := encoder.weights(part)).requires_grad:  # Not if all its weights are 0.
                    again.backward(grad)
        return {
            "loss": (ranking + penalty).item(),
            "ranking": ranking.item(),
            "penalty": penalty.item(),
            "accuracy": (scores.argmax(1) == targets).float().mean().item(),
            "query_terms": asked.count_nonzero().item() / len(asked),
            "document_terms": offered.count_nonzero().item() / len(offered),
        }

    return Phase("train", updates, settings, backward, ("loss", "accuracy", "query_terms", "document_terms"))
