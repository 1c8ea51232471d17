"""`saltus retriever train`"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from saltus.adapt.fitting import CHECKPOINT, fit, read_recipe, running
from saltus.adapt.retriever.losses import adaptation, contrast
from saltus.adapt.retriever.recipe import RetrieverRecipe
from saltus.engine import ModelSettings, loading, tiny
from saltus.errors import SaltusError
from saltus.retrieval import beir
from saltus.retrieval.encoder import Encoder, Trunks
from saltus.retrieval.index import Hit
from saltus.retrieval.learned import digest_of
from saltus.retrieval.lexical import BM25
from saltus.retrieval.saved import save_retriever
from saltus.retrieval.settings import IN_RUN
from saltus.seeds import derive
from saltus.train.checkpoints import reading, writing
from saltus.train.display import Display
from saltus.train.folder import folder_for


def train_retriever(
    recipe: str | Path,
    changes: Mapping[str, Any] | None = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    progress: bool = False,
    trunks: Trunks | None = None,
) -> Path:
    """Adapt a causal model, train it to rank, and give the folder of the retriever.

    The arguments are those of `saltus.train.train`. Runs with the same frozen layers may share `trunks`.
    """
    settings = read_recipe(RetrieverRecipe, recipe, changes or {})
    if settings.data.folder is None:
        raise SaltusError("say what to train on: --data FOLDER, in BEIR's layout")
    data = beir.read_collection(settings.data.folder, settings.data.split)
    text = beir.read_corpus(settings.data.text) if settings.data.text else data.corpus
    mine, folder = _miner(settings, data), folder_for(recipe, out, resume)
    with running(folder, settings, resume), Display(progress) as display:
        display.say(f"Training in {folder.path}")
        model, encoder = _load(settings, itertools.chain(data.corpus.values(), data.queries.values()))
        encoder.trunks = trunks or Trunks(settings.engine.cache_gb)
        weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if settings.start:
            _start_from(settings.start, settings, weights)
        phases = [
            adaptation(
                encoder, list(text.values()), settings.adaptation, derive(settings.seed, "adaptation")
            ),
            contrast(encoder, data, mine, settings.train, derive(settings.seed, "train")),
        ]
        read: list[Mapping[str, object]] = [data.corpus, data.queries, data.judgements, text]
        fit(weights, phases, folder, settings.output, display, "".join(map(digest_of, read)))
        with writing(folder.path / IN_RUN):
            save_retriever(folder.path / IN_RUN, model, encoder)
    return folder.path / IN_RUN


def _miner(settings: RetrieverRecipe, data: beir.Collection) -> Callable[[str, int], Sequence[Hit]]:
    if not settings.train.negatives or settings.train.updates == 0:
        return lambda query, k: ()
    if (path := settings.data.negatives) is None:
        index = BM25(data.corpus)
        return lambda query, k: index.search(data.queries[query], k)
    run = beir.read_run(path)
    if not run.keys() & data.queries.keys():
        raise SaltusError(
            f"data.negatives: {path} has none of the queries of the split {settings.data.split}"
        )
    for name in (hit.id for hits in run.values() for hit in hits if hit.id not in data.corpus):
        raise SaltusError(f"data.negatives: {path} names the document {name!r}, which is not in the corpus")
    return lambda query, k: run.get(query, ())[:k]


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


@torch.no_grad()
def _start_from(run: Path, settings: RetrieverRecipe, weights: Mapping[str, torch.Tensor]) -> None:
    if not (run / CHECKPOINT).is_file():
        raise SaltusError(f"start: {run} has no {CHECKPOINT}; give the folder of `saltus retriever train`")
    if read_recipe(RetrieverRecipe, run, {}).model != settings.model:
        raise SaltusError(f"start: {run} was trained with another [model]; use the same")
    with reading(run / CHECKPOINT):
        saved = load_file(run / CHECKPOINT)
        for name, weight in weights.items():
            weight.copy_(saved[name])
