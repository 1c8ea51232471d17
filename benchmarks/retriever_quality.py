"""Trains each variant of the sparse retriever, and compares it with BM25 and a dense model.

    python benchmarks/retriever_quality.py FOLDER --out DIR [--only NAME...] [--set key=value]... [--json]

FOLDER is FairytaleQA (github.com/uci-soe/FairytaleQAData, Apache-2.0) in BEIR's layout: a section is a
document whose id is STORY#NUMBER, and train, dev and test have different stories. To fit a CPU, each split
keeps only its short sections, without titles, and the questions whose evidence is all among them. What DIR
already holds is not done again. The frozen layers read each text once, for all the variants.
"""

import argparse
import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from safetensors.torch import load_file, save_file
from scipy import sparse

from saltus import SaltusError, files
from saltus.adapt import train_retriever
from saltus.parts import parse_assignments
from saltus.retrieval import beir, metrics
from saltus.retrieval.encoder import Encoder, FrozenLayerCache
from saltus.retrieval.index import Fused, Hit
from saltus.retrieval.inverted import InvertedIndex, write_index
from saltus.retrieval.lexical import BM25
from saltus.retrieval.saved import load_retriever
from saltus.retrieval.settings import IN_RUN, find_retriever

WORDS = {"train": 95, "dev": 95, "test": 120}
SHARES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
Ranker = Callable[[str], list[Hit]]
"""A function from a question's id to its ranked hits."""
NO_ADAPTATION, NO_CONTRAST = {"adaptation.updates": 0}, {"train.updates": 0}
ADAPTED = NO_ADAPTATION | {"start": "adapted"}
MARGIN = NO_ADAPTATION | {"encoder.margin": 3, "train.temperature": 5, "train.learning_rate": 5e-4}
RUNS: dict[str, dict[str, Any]] = {
    "untrained": NO_ADAPTATION | NO_CONTRAST,
    "adapted": NO_CONTRAST,
    "echo": ADAPTED,
    "plain": ADAPTED | {"encoder.variant": "plain"},
    "bidirectional": ADAPTED | {"encoder.variant": "bidirectional"},
    "unadapted": NO_ADAPTATION,
    "margin, untrained": MARGIN | NO_CONTRAST,
    "margin": MARGIN,
}
BITS = {"32 bits": None, "8 bits": 8, "4 bits": 4}
"""These are scored on dev, since quantised layers must read every text again."""


def cut(source: Path, split: str, out: Path) -> beir.Collection:
    """A BEIR folder with one split's short sections."""
    whole = beir.read_collection(source, split)
    stories = {story_of(name) for grades in whole.judgements.values() for name in grades}
    rows = map(json.loads, (source / "corpus.jsonl").read_text(encoding="utf-8").splitlines())
    corpus = {
        row["_id"]: row["text"]
        for row in rows
        if story_of(row["_id"]) in stories and len(row["text"].split()) <= WORDS[split]
    }
    kept = {query: grades for query, grades in whole.judgements.items() if grades.keys() <= corpus.keys()}
    for name, texts in {"corpus": corpus, "queries": {query: whole.queries[query] for query in kept}}.items():
        lines = (json.dumps({"_id": key, "text": text}) + "\n" for key, text in texts.items())
        files.write_text(out / split / f"{name}.jsonl", "".join(lines))
    lines = (f"{query}\t{name}\t1\n" for query, grades in kept.items() for name in grades)
    files.write_text(out / split / f"qrels/{split}.tsv", "".join(lines))
    return beir.read_collection(out / split, split)


def story_of(document: str) -> str:
    return document.rpartition("#")[0]


def shared_trunks(encoder: Encoder, data: beir.Collection, file: Path, trunks: FrozenLayerCache) -> None:
    """The frozen layers are causal in every variant, so a text's states are the start of its echo's."""
    if not encoder.frozen_layers:
        return
    texts = [
        *encoder.tokenize(list(data.queries.values()), encoder.settings.query_tokens),
        *encoder.tokenize(list(data.corpus.values()), encoder.settings.document_tokens),
    ]
    if not file.exists():
        rows = ([encoder.row(tokens, 2) for tokens in batch] for batch in encoder.batches(texts))
        states = [hidden.clone() for batch in rows for hidden in encoder.trunk_states(batch)]
        with files.atomic(file) as scratch:
            save_file({str(i): hidden for i, hidden in enumerate(states)}, scratch)
    for i, hidden in load_file(file).items():
        for copies in (1, 2):
            row = encoder.row(texts[int(i)], copies)
            trunks.states[row] = hidden[: len(row)]


def encoded(encoder: Encoder, data: beir.Collection, folder: Path) -> None:
    documents = encoder.documents(list(data.corpus.values()))
    write_index(folder / "index", list(data.corpus), lambda run: documents[run], "benchmark", "")
    sparse.save_npz(folder / "queries.npz", encoder.queries(list(data.queries.values())))
    encoder.trunks = FrozenLayerCache()  # A new text goes through every layer.
    weights = {weight.data_ptr(): weight.nbytes for weight in encoder.network.model.state_dict().values()}
    costs = {
        "encode ms": timed(lambda text: encoder.queries([text]), list(data.queries.values())[:10]),
        "document ms": timed(lambda text: encoder.documents([text]), list(data.corpus.values())[:3]),
        "model MB": sum(weights.values()) / 1e6,
    }
    files.write_json(folder / "costs.json", costs)


def timed(function: Callable[[str], object], inputs: Sequence[str]) -> float:
    """The median of the processor's milliseconds."""
    times = []
    for given in inputs:
        began = time.process_time()
        function(given)
        times.append(1000 * (time.process_time() - began))
    return float(np.median(times))


class Stored:
    """An `Index` that is asked by a question's id."""

    def __init__(self, rank: Ranker, data: beir.Collection) -> None:
        self.run = {query: rank(query) for query in data.queries}

    def search(self, query: str, k: int) -> list[Hit]:
        return self.run[query][:k]


def learned(folder: Path, data: beir.Collection, idf: bool) -> tuple[Stored, dict[str, float]]:
    index, vectors = InvertedIndex(folder / "index", "benchmark"), sparse.load_npz(folder / "queries.npz")
    rows = {query: vectors[[i]] for i, query in enumerate(data.queries)}
    costs = json.loads((folder / "costs.json").read_text()) | {
        "query terms": vectors.nnz / len(rows),
        "document terms": index.manifest.postings / len(data.corpus),
        "index kB": index.size / 1e3,
        "search ms": timed(lambda query: index.top(rows[query], 10, idf), list(rows)[:20]),
    }
    return Stored(lambda query: index.top(rows[query], len(data.corpus), idf), data), costs


def lexical(data: beir.Collection) -> tuple[Stored, dict[str, float]]:
    index = BM25(data.corpus)
    costs = {
        "index kB": sum(np.asarray(array).nbytes for array in index._model.scores.values()) / 1e3,
        "search ms": timed(lambda text: index.search(text, 10), list(data.queries.values())),
    }
    return Stored(lambda query: index.search(data.queries[query], len(data.corpus)), data), costs


def dense(name: str, data: beir.Collection) -> tuple[Stored, dict[str, float]]:
    from saltus.engine.models.embedding import encoder

    encode, names, texts = encoder(name), list(data.corpus), list(data.queries.values())
    documents = encode(list(data.corpus.values()))
    documents /= np.linalg.norm(documents, axis=1, keepdims=True)
    costs = {"index kB": documents.nbytes / 1e3, "encode ms": timed(lambda text: encode([text]), texts[:10])}
    vectors = dict(zip(data.queries, encode(texts), strict=True))

    def rank(query: str) -> list[Hit]:
        scores = documents @ vectors[query]
        return [Hit(names[i], float(scores[i])) for i in np.argsort(-scores)]

    return Stored(rank, data), costs | {"search ms": timed(rank, list(vectors))}


def scores_of(index: Stored | Fused, data: beir.Collection) -> dict[str, np.ndarray]:
    """Each measure for each question. Questions take their story for granted, hence the last."""
    measures = defaultdict(list)
    for query, grades in data.judgements.items():
        hits, story = index.search(query, len(data.corpus)), story_of(next(iter(grades)))
        within = metrics.measure([hit for hit in hits if story_of(hit.id) == story], grades)["nDCG@10"]
        for name, value in (metrics.measure(hits, grades) | {"nDCG@10 in the story": within}).items():
            measures[name].append(value)
    return {name: np.array(values) for name, values in measures.items()}


def interval(values: np.ndarray, data: beir.Collection) -> list[float]:
    """The mean, and a 95% bootstrap interval that draws whole stories."""
    _, stories = np.unique(
        [story_of(next(iter(grades))) for grades in data.judgements.values()], return_inverse=True
    )
    sums, counts = np.bincount(stories, values), np.bincount(stories)
    resampled = np.random.default_rng(0).integers(len(counts), size=(4000, len(counts)))
    return [values.mean(), *np.quantile(sums[resampled].sum(1) / counts[resampled].sum(1), [0.025, 0.975])]


def report(ranked: dict[str, Stored], data: dict[str, beir.Collection], split: str) -> dict[str, Any]:
    """Alone, and fused with BM25 at the share that does best on dev. A lead is a paired difference."""
    bm25 = {name: lexical(data[name])[0] for name in ranked}

    def fused(name: str, share: float) -> dict[str, np.ndarray]:
        return scores_of(Fused(bm25[name], ranked[name], share), data[name])

    share = max(SHARES, key=lambda share: fused("dev", share)["nDCG@10"].mean())
    baseline, row = scores_of(bm25[split], data[split]), {"share": share}
    for label, scores in {"": scores_of(ranked[split], data[split]), "fused ": fused(split, share)}.items():
        row |= {label + name: values.mean() for name, values in scores.items()}
        row[f"{label}nDCG@10"] = interval(scores["nDCG@10"], data[split])
        row[f"{label}lead"] = interval(scores["nDCG@10"] - baseline["nDCG@10"], data[split])
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="*", choices=[*RUNS, *BITS], default=[*RUNS, *BITS])
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    parser.add_argument("--dense", default="sentence-transformers/all-MiniLM-L6-v2", help="empty for none")
    parser.add_argument("--set", action="append", default=[], help="change the csplade recipe")
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    arguments = parser.parse_args()
    out, split, trunks = arguments.out, arguments.split, FrozenLayerCache()
    data = {name: cut(arguments.folder, name, out) for name in dict.fromkeys(["train", "dev", split])}
    judged = list(data)[1:]

    def trained(name: str) -> Path:
        if not (out / name / IN_RUN).exists():
            changes = {"data.folder": out / "train", **parse_assignments(arguments.set), **RUNS[name]}
            if "start" in changes:
                changes["start"] = trained(changes["start"])
            with patch(
                "saltus.adapt.retriever.training.FrozenLayerCache", lambda _: trunks
            ):  # One cache for all runs.
                train_retriever("csplade", changes, out=out / name, resume=True, progress=True)
        return out / name

    def measured(name: str, run: str, where: str, bits: int | None = None) -> Path:
        folder = out / "measured" / name / where
        if not (folder / "costs.json").exists():
            settings = find_retriever(trained(run))[1].encoder.model_copy(update={"bits": bits})
            encoder = load_retriever(out / run, settings)
            encoder.trunks = FrozenLayerCache() if bits else trunks
            encoded(encoder, data[where], folder)
        return folder

    encoder = load_retriever(trained("untrained"))
    for name, collection in data.items():
        shared_trunks(encoder, collection, out / name / "trunks.safetensors", trunks)
    results: dict[str, Any] = {
        name: [len(collection.corpus), len(collection.queries)] for name, collection in data.items()
    }

    def add(name: str, rankers: dict[str, tuple[Stored, dict[str, float]]], where: str = split) -> None:
        results[name] = (
            report({key: ranker[0] for key, ranker in rankers.items()}, data, where) | rankers[where][1]
        )
        print(name, json.dumps(results[name], default=float), file=sys.stderr)

    add("bm25", {where: lexical(data[where]) for where in judged})
    if arguments.dense:
        add("dense", {where: dense(arguments.dense, data[where]) for where in judged})
    for name in arguments.only:
        try:
            run, bits = ("margin", BITS[name]) if name in BITS else (name, None)
            folders = {
                where: measured(name, run, where, bits) for where in (["dev"] if name in BITS else judged)
            }
        except SaltusError as error:
            results[name] = str(error)
            print(name, error, file=sys.stderr)
            continue
        for label, idf in {name: False, f"{name}, idf": True}.items():
            rankers = {where: learned(folder, data[where], idf) for where, folder in folders.items()}
            add(label, rankers, list(rankers)[-1])
    print(json.dumps(results, indent=None if arguments.json else 1))


if __name__ == "__main__":
    main()
