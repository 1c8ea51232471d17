"""`saltus retriever`"""

import json
import logging
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from saltus import files
from saltus.cli.options import Assignments, Flag
from saltus.errors import SaltusError
from saltus.parts import parse_assignments

retriever = App(name="retriever", help="Train a sparse retriever from a causal model, and search with it.")
_RANKING = "a ranking that Saltus wrote"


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
        A retrieval method from `saltus methods`, or the path of a TOML file.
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
    from saltus.adapt.retriever.search import build_index

    built = build_index(retriever, corpus, out, parse_assignments(assignments))
    count = len(built.ids)
    each = built.manifest.postings / count
    print(f"{out} has {count:,} documents, {each:,.0f} terms to each, in {built.size / 1e6:,.2f} MB")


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
    if (query is None) == (queries is None):
        raise SaltusError("give either the words to search for, or --queries FILE")
    if k < 1:
        raise SaltusError(f"--k should be greater than 0, not {k}")
    from saltus.adapt.retriever.search import rank
    from saltus.retrieval import beir

    if out:
        files.check_output(out, _RANKING, beir.is_own_run, [queries, fuse])
    texts = beir.read_texts(queries, "queries") if queries else {"query": query or ""}
    corpus = beir.read_corpus(fuse) if fuse else {}
    run = rank(
        retriever, parse_assignments(assignments), texts, k, index=index, corpus=corpus, fuse=bool(fuse)
    )
    text = beir.run_text(run)
    if not text:
        logging.getLogger("saltus").info("Nothing found.")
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
        The file in qrels/ that has the relevance judgements.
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
    from saltus.retrieval.settings import count_trained_on

    if out:
        files.check_output(out, _RANKING, beir.is_own_run, [Path(ranker)])
    corpus, queries, judgements = collection = beir.read_collection(data, split)
    depth, trained_on = metrics.DEPTH + 1, 0  # One may be the query itself.
    if files.is_run(Path(ranker)) or (ranker != "bm25" and not Path(ranker).is_file()):
        from saltus.adapt.retriever.search import rank  # Only this needs torch.

        changes = parse_assignments(assignments)
        run = rank(Path(ranker), changes, queries, depth, index=index, corpus=corpus, fuse=fuse)
        trained_on = count_trained_on(Path(ranker), queries.values())
    elif index or fuse or assignments:
        raise SaltusError(f"--index, --fuse and --set are for a trained retriever, not for {ranker}")
    elif ranker == "bm25":
        lexical = BM25(corpus)
        run = {name: lexical.search(text, depth) for name, text in queries.items()}
    else:
        run = beir.read_run(Path(ranker), queries)
    run = beir.without_own_text(run, collection)
    if not Path(ranker).is_file():
        run = {name: hits[: metrics.DEPTH] for name, hits in run.items()}
    if out:
        files.write_text(out, beir.run_text(run))
    scores = metrics.summary(run, judgements) | ({"trained_on": trained_on} if trained_on else {})
    lines = [f"{name:12}{round(value, 4)}" for name, value in scores.items()]
    print(json.dumps(scores) if as_json else "\n".join(lines))
