"""`saltus retriever train`"""

import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from saltus.adapt.fitting import check_resumable, fit, plan_run, running, stored_digest, take_weights
from saltus.adapt.recipe import read_recipe
from saltus.adapt.retriever.losses import adaptation, contrast
from saltus.adapt.retriever.recipe import RetrieverRecipe
from saltus.engine import loading, tiny
from saltus.engine.settings import ModelSettings
from saltus.errors import SaltusError
from saltus.retrieval import beir
from saltus.retrieval.encoder import Encoder, Trunks
from saltus.retrieval.index import Hit
from saltus.retrieval.learned import digest_of
from saltus.retrieval.lexical import BM25
from saltus.retrieval.saved import save_retriever
from saltus.retrieval.settings import IN_RUN
from saltus.seeds import derive
from saltus.train.checkpoints import writing
from saltus.train.display import Display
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
    """Adapt a causal model, train it to rank, and give the folder of the retriever.

    The arguments are those of `saltus.train.train`.
    """
    settings, folder = plan_run(RetrieverRecipe, recipe, changes, out, resume)
    if settings.data.folder is None:
        raise SaltusError("say what to train on: --data FOLDER, in BEIR's layout")
    check_resumable(folder, folder.path / IN_RUN, resume)
    whole = beir.read_collection(settings.data.folder, settings.data.split)
    held_out = beir.held_out(settings.data.folder, settings.data.split, whole.queries)
    if not (data := whole.without(held_out)).queries:
        raise SaltusError(f"every query of the split {settings.data.split} is also held out; give it its own")
    text = beir.read_corpus(settings.data.text) if settings.data.text else data.corpus
    negatives = _read_negatives(settings.data.negatives, whole) if settings.data.negatives else {}
    mine = _miner(settings, data, negatives)
    with running(folder, settings, resume), Display(progress) as display:
        display.say(f"Training in {folder.path}")
        if held_out:
            log.info("Leaving out %d training queries that a held-out split also asks.", len(held_out))
        model, encoder = _load(settings, itertools.chain(data.corpus.values(), whole.queries.values()))
        encoder.trunks = Trunks(settings.engine.cache_gb)
        weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if settings.start:
            take_weights(weights, _checkpoint_of(settings.start, settings))
        phases = [
            adaptation(
                encoder, list(text.values()), settings.adaptation, derive(settings.seed, "adaptation")
            ),
            contrast(encoder, data, mine, settings.train, derive(settings.seed, "train")),
        ]
        read: list[Mapping[str, object]] = [data.corpus, whole.queries, whole.judgements, text, negatives]
        digest, seen = "".join(map(digest_of, read)), whole
        if digest != stored_digest(folder):  # The first release left no query out, and had only that digest.
            digest, seen = digest + digest_of(data.queries), data
        fit(weights, phases, settings, folder, display, digest)
        updates, queries = sum(phase.updates for phase in phases), seen.queries.values()
        with writing(folder.path / IN_RUN):
            save_retriever(
                folder.path / IN_RUN, model, encoder, updates, queries if phases[-1].updates else ()
            )
    return folder.path / IN_RUN


def _read_negatives(path: Path, data: beir.Collection) -> beir.Run:
    run = beir.read_run(path, data.queries)
    for name in (hit.id for hits in run.values() for hit in hits if hit.id not in data.corpus):
        raise SaltusError(f"data.negatives: {path} names the document {name!r}, which is not in the corpus")
    return run


def _miner(
    settings: RetrieverRecipe, data: beir.Collection, negatives: beir.Run
) -> Callable[[str, int], Sequence[Hit]]:
    if negatives or not settings.train.negatives or settings.train.updates == 0:
        return lambda query, k: negatives.get(query, ())[:k]
    index = BM25(data.corpus)
    return lambda query, k: index.search(data.queries[query], k)


def _load(settings: RetrieverRecipe, texts: Iterable[str]) -> tuple[Any, Encoder]:
    """The model to save, and its encoder. The tiny model takes its words from `texts`, and trains whole."""
    chosen = ModelSettings(**settings.model.model_dump())
    if shape := tiny.tiny_shape(chosen.name):
        tokenizer, chosen = tiny.tiny_tokenizer(texts), ModelSettings(lora_rank=0)
        model = tiny.tiny_model(tokenizer, *shape, settings.seed)
    else:
        device = loading.choose_device(settings.engine.device)
        precision = loading.choose_precision(settings.engine.dtype, device)
        stored_as = precision if chosen.lora_rank else torch.float32
        model, tokenizer = loading.load_pretrained(chosen.name, stored_as, device, quantize=False)
    whole, frozen = loading.make_trainable(model, chosen, settings.seed)
    return whole, Encoder(model, tokenizer, settings.encoder, settings.engine, frozen)


def _checkpoint_of(run: Path, settings: RetrieverRecipe) -> Path:
    if not (last := RunFolder(run).checkpoints.last()):
        raise SaltusError(f"start: {run} has no checkpoint; give the folder of `saltus retriever train`")
    if read_recipe(RetrieverRecipe, run, {}).model != settings.model:
        raise SaltusError(f"start: {run} was trained with another [model]; use the same")
    return last
