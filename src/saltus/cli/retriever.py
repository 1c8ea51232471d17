"""`saltus retriever`"""

import json
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

from saltus import files
from saltus.cli.options import Assignments, Flag
from saltus.errors import SaltusError
from saltus.parts import check, parse_assignments

if TYPE_CHECKING:
    from saltus.retrieval.beir import Run
    from saltus.retrieval.encoder import Encoder
    from saltus.retrieval.index import Hit, Index
    from saltus.retrieval.learned import Learned

log = logging.getLogger("saltus")

_QUERIES = 256
"""Encoded together."""
retriever = App(name="retriever", help="Train a sparse retriever from a causal model, and search with it.")


@retriever.command
def train(
    recipe: str,
    /,
    *,
    data: Path | None = None,
    out: Path | None = None,
    assignments: Assignments = (),
    resume: Flag = False,
) -> None:
    """Adapt a model, and train it to rank.

    Parameters
    ----------
    recipe
        A bundled recipe, such as csplade, or the path of a TOML file.
    data
        A folder in BEIR's layout, with qrels/train.tsv.
    out
        The run folder. By default, a new one under runs/.
    assignments
        Change a recipe key, as in --set encoder.variant=plain. May be repeated.
    resume
        Go on from the checkpoint in the run folder.
    """
    from saltus.adapt import train_retriever

    changes = ({"data.folder": data} if data else {}) | parse_assignments(assignments)
    print("The retriever is", train_retriever(recipe, changes, out=out, resume=resume, progress=True))


@retriever.command
def index(retriever: Path, corpus: Path, /, *, out: Path, assignments: Assignments = ()) -> None:
    """Index a corpus. Run again after a stop, it goes on from the last block that it finished.

    Parameters
    ----------
    retriever
        The folder of a trained retriever, or of its run.
    corpus
        A BEIR folder, or a file of documents.
    out
        The folder of the index.
    assignments
        Change a key of [encoder] or [engine], as in --set encoder.bits=8. May be repeated.
    """
    from saltus.retrieval import beir, learned

    texts, encoder = beir.read_corpus(corpus), _encoder(retriever, assignments)
    learned.build(encoder, texts, out)
    built = learned.Learned(encoder, out).inverted
    each = built.manifest.postings / len(texts)
    print(f"{out} has {len(texts):,} documents, {each:,.0f} terms to each, in {built.size / 1e6:,.2f} MB")


@retriever.command
def search(
    retriever: Path,
    index: Path,
    query: str | None = None,
    /,
    *,
    queries: Path | None = None,
    k: int = 10,
    fuse: Path | None = None,
    out: Path | None = None,
    assignments: Assignments = (),
) -> None:
    """Rank documents for a query, or for a file of them, and write a TREC run.

    Parameters
    ----------
    retriever
        The folder of the retriever that built the index.
    index
        The folder of the index.
    query
        The words to search for.
    queries
        A file such as BEIR's queries.jsonl, in place of one query.
    k
        The most documents for a query.
    fuse
        The corpus of the index, to fuse the ranking with BM25's.
    out
        The run file. By default, standard output.
    assignments
        Change a key of [encoder] or [engine]. May be repeated.
    """
    from pydantic import PositiveInt

    from saltus.retrieval import beir

    if (query is None) == (queries is None):
        raise SaltusError("give either the words to search for, or --queries FILE")
    k = check(k, PositiveInt, "--k")
    asked = beir.read_texts(queries, "queries") if queries else {"query": query or ""}
    texts = beir.read_corpus(fuse) if fuse else None
    from saltus.retrieval.learned import Learned

    own = Learned(_encoder(retriever, assignments), index, texts)
    text = beir.run_text(_run(_fused(own, texts) if texts else own, asked, k, own))
    if not text:
        log.info("Nothing found.")
    if out:
        files.write_text(out, text)
    else:
        print(text, end="")


@retriever.command(name="eval")
def evaluate(
    ranker: str,
    data: Path,
    /,
    *,
    split: str = "test",
    index: Path | None = None,
    fuse: Flag = False,
    out: Path | None = None,
    assignments: Assignments = (),
    as_json: Annotated[Flag, Parameter(name="--json")] = False,
) -> None:
    """Measure nDCG@10, MRR@10 and recall.

    Parameters
    ----------
    ranker
        The folder of a trained retriever, a TREC run file, or bm25.
    data
        A folder in BEIR's layout.
    split
        Which file of qrels/ judges.
    index
        The retriever's index of the corpus. By default it is built, and kept in the cache.
    fuse
        Fuse the retriever's ranking with BM25's.
    out
        Also write the ranking to this file, as a TREC run.
    assignments
        Change a key of [encoder] or [engine]. May be repeated.
    as_json
        Print a JSON object.
    """
    from saltus.retrieval import beir, metrics
    from saltus.retrieval.lexical import BM25

    collection = beir.read_collection(data, split)
    if ranker != "bm25" and not Path(ranker).is_file():
        from saltus.retrieval.learned import Learned, cached

        encoder = _encoder(Path(ranker), assignments)
        own = Learned(encoder, index, collection.corpus) if index else cached(encoder, collection.corpus)
        run = _run(_fused(own, collection.corpus) if fuse else own, collection.queries, metrics.DEPTH, own)
    elif index or fuse or assignments:
        raise SaltusError(f"--index, --fuse and --set are for a trained retriever, not for {ranker}")
    elif ranker == "bm25":
        run = _run(BM25(collection.corpus), collection.queries, metrics.DEPTH)
    elif not (run := beir.read_run(Path(ranker))).keys() & collection.queries.keys():
        raise SaltusError(f"{ranker} has none of the queries of the split {split}; choose another --split")
    found = metrics.means(run, collection.judgements)
    counts = {
        "queries": len(collection.queries),
        "unanswered": sum(not run.get(q) for q in collection.queries),
    }
    lines = [f"{name:12}{round(value, 4)}" for name, value in (found | counts).items()]
    print(json.dumps(found | counts) if as_json else "\n".join(lines))
    if out:
        files.write_text(out, beir.run_text(run))


def _encoder(path: Path, assignments: Iterable[str]) -> "Encoder":
    from saltus.retrieval.settings import find_retriever

    saved = {"encoder": find_retriever(path)[1].encoder.model_dump()}
    from saltus.adapt.retriever.recipe import Use
    from saltus.retrieval.saved import load_retriever
    from saltus.train.recipe import load_tables

    use = load_tables(Use, None, saved | parse_assignments(assignments))
    return load_retriever(path, use.encoder, use.engine)


def _fused(own: "Learned", texts: Mapping[str, str]) -> "Index":
    from saltus.retrieval.fusion import Fused
    from saltus.retrieval.lexical import BM25

    return Fused(BM25(texts), own, own.encoder.settings.bm25_share)


def _run(index: "Index", queries: Mapping[str, str], k: int, own: "Learned | None" = None) -> "Run":
    """`own` is the learned part of `index`, if it has one."""
    run: dict[str, list[Hit]] = {}
    names = list(queries)
    for first in range(0, len(names), _QUERIES):
        if first:
            log.info("Searched for %s of %s queries", f"{first:,}", f"{len(names):,}")
        batch = {name: queries[name] for name in names[first : first + _QUERIES]}
        if own:
            own.expect(batch.values())
        run |= {name: index.search(text, k) for name, text in batch.items()}
    return run
