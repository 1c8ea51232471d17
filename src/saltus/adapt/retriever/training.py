"""A retriever's training run, from the data to the saved encoder."""

import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from saltus.adapt.fitting import check_resumable, fit, load_weights, plan_run, running, stored_digest
from saltus.adapt.recipe import read_recipe
from saltus.adapt.retriever.generated import generated_collection
from saltus.adapt.retriever.losses import adaptation, contrast
from saltus.adapt.retriever.recipe import RetrieverRecipe
from saltus.engine.models import loading, tiny
from saltus.engine.settings import ModelSettings
from saltus.errors import SaltusError
from saltus.retrieval import beir
from saltus.retrieval.encoder import Encoder, FrozenLayerCache
from saltus.retrieval.index import Hit
from saltus.retrieval.learned import digest_of
from saltus.retrieval.lexical import BM25
from saltus.retrieval.saved import save_retriever
from saltus.retrieval.settings import IN_RUN
from saltus.seeds import derive
from saltus.train.checkpoints import writing
from saltus.train.folder import RunFolder

log = logging.getLogger("saltus")


def train_retriever(
    recipe: str | Path,
    changes: Mapping[str, Any] | None = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    progress: bool = False,
) -> Path:
    """Adapt a causal model, train it to rank, and return the folder of the retriever.

    The arguments are those of `saltus.train.train`.
    """
    settings, folder = plan_run(RetrieverRecipe, recipe, changes, out, resume)
    check_resumable(folder, folder.path / IN_RUN, resume)
    collection, held_out = _read_collection(settings)
    data = collection.without(held_out)
    if not data.queries:
        raise SaltusError(f"every query of the split {settings.data.split} is also held out; give it its own")
    text = beir.read_corpus(settings.data.text) if settings.data.text else data.corpus
    negatives = _read_negatives(settings.data.negatives, collection) if settings.data.negatives else {}
    mine = _miner(settings, data, negatives)
    with running(folder, settings, resume, progress) as display:
        display.say(f"Training in {folder.path}")
        if held_out:
            log.info("Leaving out %d training queries that a held-out split also asks.", len(held_out))
        model, encoder = _load(settings, itertools.chain(data.corpus.values(), collection.queries.values()))
        encoder.trunks = FrozenLayerCache(settings.engine.cache_gb)
        weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if settings.start:
            load_weights(weights, _checkpoint_of(settings.start, settings))
        phases = [
            adaptation(
                encoder, list(text.values()), settings.adaptation, derive(settings.seed, "adaptation")
            ),
            contrast(encoder, data, mine, settings.train, derive(settings.seed, "train")),
        ]
        inputs: list[Mapping[str, object]] = [
            data.corpus,
            collection.queries,
            collection.judgements,
            text,
            negatives,
        ]
        digest, trained_on = "".join(map(digest_of, inputs)), collection
        if digest != stored_digest(folder):  # The first release left no query out, and had only that digest.
            digest, trained_on = digest + digest_of(data.queries), data
        fit(weights, phases, settings, folder, display, digest)
        updates, queries = sum(phase.updates for phase in phases), trained_on.queries.values()
        with writing(folder.path / IN_RUN):
            save_retriever(
                folder.path / IN_RUN, model, encoder, updates, queries if phases[-1].updates else ()
            )
    return folder.path / IN_RUN


def _read_collection(settings: RetrieverRecipe) -> tuple[beir.Collection, set[str]]:
    """The training split, and the ids of those of its queries that a held-out split also asks."""
    data = settings.data
    if data.generated:
        return generated_collection(data.generated, settings.seed), set()
    if data.folder is None:
        raise SaltusError("say what to train on: --data FOLDER, in BEIR's layout")
    collection = beir.read_collection(data.folder, data.split)
    return collection, beir.held_out(data.folder, data.split, collection.queries)


def _read_negatives(path: Path, data: beir.Collection) -> beir.Run:
    run = beir.read_run(path, data.queries)
    for name in (hit.id for hits in run.values() for hit in hits if hit.id not in data.corpus):
        raise SaltusError(f"data.negatives: {path} names the document {name!r}, which is not in the corpus")
    return run


def _miner(
    settings: RetrieverRecipe, data: beir.Collection, negatives: beir.Run
) -> Callable[[str, int], Sequence[Hit]]:
    """A function that ranks candidates for a query's hard negatives: from the TREC run, or by BM25."""
    if negatives or not settings.train.negatives or settings.train.updates == 0:
        return lambda query, k: negatives.get(query, ())[:k]
    index = BM25(data.corpus)
    return lambda query, k: index.search(data.queries[query], k)


def _load(settings: RetrieverRecipe, texts: Iterable[str]) -> tuple[Any, Encoder]:
    """The model to save, and its encoder.

    The tiny model takes its vocabulary from `texts`, and trains all its weights.
    """
    model_settings = ModelSettings(**settings.model.model_dump())
    if shape := tiny.tiny_shape(model_settings.name):
        tokenizer, model_settings = tiny.tiny_tokenizer(texts), ModelSettings(lora_rank=0)
        model = tiny.tiny_model(tokenizer, *shape, settings.seed)
    else:
        device = loading.choose_device(settings.engine.device)
        precision = loading.choose_precision(settings.engine.dtype, device)
        stored_as = precision if model_settings.lora_rank else torch.float32
        model, tokenizer = loading.load_pretrained(model_settings.name, stored_as, device, quantize=False)
    trainable, frozen_layers = loading.make_trainable(model, model_settings, settings.seed)
    return trainable, Encoder(model, tokenizer, settings.encoder, settings.engine, frozen_layers)


def _checkpoint_of(run: Path, settings: RetrieverRecipe) -> Path:
    if not (last := RunFolder(run).checkpoints.last()):
        raise SaltusError(f"start: {run} has no checkpoint; give the folder of `saltus retriever train`")
    if read_recipe(RetrieverRecipe, run, {}).model != settings.model:
        raise SaltusError(f"start: {run} was trained with another [model]; use the same")
    return last
