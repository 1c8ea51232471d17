"""The two phases that make a causal model a sparse retriever: adaptation and contrastive training."""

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

from saltus import registry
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
    """Next-token prediction under the causal mask, plus the auxiliary loss that `adaptation.loss` names."""
    encoder.check_length(settings.length or 0, "adaptation.length")
    texts = [text for text in texts if text.strip()]
    if settings.updates and not texts:
        raise SaltusError("every document for adaptation is blank; look at data.text or the corpus")

    @cache
    def packed(length: int) -> np.ndarray:
        """The shuffled texts as one token stream, only as long as the phase needs."""
        remaining, rows = settings.updates * settings.rows * length, []
        for text in Random(seed).sample(texts, len(texts)):
            rows.append(np.array(encoder.row(encoder.tokenize([text])[0]), np.int32))
            remaining -= len(rows[-1])
            if remaining < 0:
                break
        return np.concatenate(rows)[1:]

    def batch_of(update: int) -> list[Ids]:
        if length := settings.length:
            indices = batch_at(update, settings.rows, math.ceil(len(packed(length)) / length), seed)
            return [tuple(packed(length)[i * length : (i + 1) * length].tolist()) for i in indices]
        chosen = [texts[i] for i in batch_at(update, settings.rows, len(texts), seed)]
        return encoder.tokenize(chosen, encoder.settings.document_tokens, "encoder.document_tokens")

    def backward(update: int) -> dict[str, float]:
        batch, head = batch_of(update), encoder.network.head
        auxiliary_loss = registry.load("adaptation", settings.loss)
        count, sums = sum(map(len, batch)), torch.zeros(3)
        for micro_batch in encoder.batches(batch):
            hidden = torch.cat(
                [states[:-1] for states in encoder.states(list(map(encoder.row, micro_batch)))]
            )
            targets = encoder.network.tensor(list(itertools.chain(*micro_batch)))
            with chunked(hidden, head.chunk_rows) as chunks:
                for chunk, chunk_targets in zip(chunks, targets.split(head.chunk_rows), strict=True):
                    logits = head.logits(chunk)
                    plain = cross_entropy(logits, chunk_targets, reduction="sum")
                    transformed = auxiliary_loss(logits, chunk_targets)
                    terms = logits.gt(0).count_nonzero().float()
                    ((plain + settings.weight * transformed) / count).backward()
                    sums += torch.stack([plain, transformed, terms]).detach().cpu()
        means = dict(zip(("plain", "transformed", "terms"), (sums / count).tolist(), strict=True))
        return {"loss": means["plain"] + settings.weight * means["transformed"], **means}

    return Phase("adaptation", settings.updates, settings, backward, ("loss", "terms"))


def flops(vectors: Tensor) -> Tensor:
    """The FLOPS regulariser: the sum over the vocabulary of each term's squared mean weight."""
    return vectors.mean(0).square().sum()


def contrast(
    encoder: Encoder,
    data: Collection,
    mine: Callable[[str, int], Sequence[Hit]],
    settings: Contrast,
    seed: int,
) -> Phase:
    """InfoNCE with in-batch and hard negatives, plus the FLOPS regulariser.

    `mine` returns the top documents for a query's id, from which its hard negatives are sampled.
    """
    positives = {
        query: [name for name, grade in grades.items() if grade > 0 and name in data.corpus]
        for query, grades in data.judgements.items()
    }
    query_ids = [query for query in positives if positives[query]]
    if not query_ids:
        raise SaltusError("no query has a document with a score above 0; look at data.split and its qrels")
    if left_out := len(data.judgements) - len(query_ids):
        log.warning("%d queries have no relevant document, and are not trained on", left_out)
    epoch_updates = math.ceil(settings.epochs * math.ceil(len(query_ids) / settings.queries))
    updates = epoch_updates if settings.updates is None else settings.updates

    @cache
    def negative_pool(query: str) -> list[str]:
        hits = mine(query, settings.depth + len(positives[query]))
        return [hit.id for hit in hits if hit.id not in positives[query]][: settings.depth]

    def backward(update: int) -> dict[str, float]:
        queries = [query_ids[i] for i in batch_at(update, settings.queries, len(query_ids), seed)]
        rng = Random(derive(seed, update))
        positive_ids = [rng.choice(positives[query]) for query in queries]
        pools = map(negative_pool, queries if settings.negatives else ())
        negative_ids = [
            name for pool in pools for name in rng.sample(pool, min(settings.negatives, len(pool)))
        ]
        documents, limits = list(dict.fromkeys(positive_ids + negative_ids)), encoder.settings
        texts = [
            *encoder.tokenize(
                [data.queries[q] for q in queries], limits.query_tokens, "encoder.query_tokens"
            ),
            *encoder.tokenize(
                [data.corpus[name] for name in documents], limits.document_tokens, "encoder.document_tokens"
            ),
        ]
        # Gradient caching: a batch too large for one pass is encoded for the loss, and again for gradients.
        micro_batches = list(encoder.batches(texts))
        with torch.set_grad_enabled(len(micro_batches) == 1):
            vectors = torch.cat(list(map(encoder.weights, micro_batches)))
        query_vectors, document_vectors = vectors.requires_grad_().split([len(queries), len(documents)])
        if not (query_vectors.any() and document_vectors.any()):
            raise SaltusError(
                f"the encoder has collapsed: at update {update + 1} of [train], all weights of the "
                f"{'documents' if query_vectors.any() else 'queries'} are 0 and no gradient is left; raise "
                "adaptation.updates or any encoder.margin, or lower train.learning_rate, "
                "train.query_flops and train.document_flops"
            )
        targets = encoder.network.tensor(list(map(documents.index, positive_ids)))
        false_negatives = [
            [name != positive and name in positives[query] for name in documents]
            for query, positive in zip(queries, positive_ids, strict=True)
        ]
        scores = (query_vectors @ document_vectors.T).masked_fill(
            torch.tensor(false_negatives, device=query_vectors.device), -torch.inf
        )
        ranking = cross_entropy(scores / settings.temperature, targets)
        ramp = min(1.0, (update + 1) / max(1.0, settings.ramp * updates)) ** 2
        penalty = ramp * (
            settings.query_flops * flops(query_vectors) + settings.document_flops * flops(document_vectors)
        )
        (ranking + penalty).backward()
        if len(micro_batches) > 1 and vectors.grad is not None:
            for micro_batch, grad in zip(
                micro_batches, vectors.grad.split(list(map(len, micro_batches))), strict=True
            ):
                recomputed = encoder.weights(micro_batch)
                if recomputed.requires_grad:  # It does not if all its weights are 0.
                    recomputed.backward(grad)
        return {
            "loss": (ranking + penalty).item(),
            "ranking": ranking.item(),
            "penalty": penalty.item(),
            "accuracy": (scores.argmax(1) == targets).float().mean().item(),
            "query_terms": query_vectors.count_nonzero().item() / len(query_vectors),
            "document_terms": document_vectors.count_nonzero().item() / len(document_vectors),
        }

    return Phase("train", updates, settings, backward, ("loss", "accuracy", "query_terms", "document_terms"))
