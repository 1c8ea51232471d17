"""BEIR's folders, and TREC's run files."""

import logging
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from saltus.errors import SaltusError, unknown
from saltus.logs.containers import text
from saltus.logs.datafiles import read_rows, text_field
from saltus.retrieval.index import Hit
from saltus.retrieval.wording import wording

log = logging.getLogger("saltus")

Judgements = dict[str, dict[str, int]]
"""For each query, the grades of documents. A grade above 0 is relevant."""
Run = Mapping[str, Sequence[Hit]]


class Collection(NamedTuple):
    corpus: dict[str, str]
    queries: dict[str, str]
    """Only those that the split judges."""
    judgements: Judgements

    def without(self, names: Container[str]) -> "Collection":
        """With some of its queries left out."""
        queries = {name: query for name, query in self.queries.items() if name not in names}
        return Collection(self.corpus, queries, {name: self.judgements[name] for name in queries})


def read_collection(folder: Path, split: str) -> Collection:
    splits = {path.stem: path for path in folder.glob("qrels/*.tsv")}
    if not splits:
        raise SaltusError(f"{folder} is not a BEIR folder: corpus.jsonl, queries.jsonl and qrels/{split}.tsv")
    if split not in splits:
        raise unknown("split", split, splits)
    judgements = read_judgements(splits[split])
    queries, corpus = read_texts(_file(folder, "queries"), "queries"), read_corpus(folder)
    if absent := [name for name in judgements if name not in queries]:
        raise SaltusError(f"{splits[split]} judges the query {absent[0]!r}, which is not among the queries")
    judged = {name for grades in judgements.values() for name in grades}
    if absent := sorted(name for name in judged if name not in corpus):
        if len(absent) == len(judged):
            raise SaltusError(
                f"{splits[split]} judges no document of the corpus; look at the id {absent[0]!r}"
            )
        log.warning("%d judged documents are not in the corpus, such as %r", len(absent), absent[0])
    return Collection(corpus, {name: queries[name] for name in judgements}, judgements)


def held_out(folder: Path, split: str, queries: Mapping[str, str]) -> set[str]:
    """Those `queries` of a split for training that say what a query of a held-out split says.

    Training on any other split holds out `test`, and training on `train` also holds out `dev` and the like.
    """
    others = [
        path
        for path in folder.glob("qrels/*.tsv")
        if path.stem != split and path.stem.lower().startswith(("test", "dev", "val", "eval"))
    ]
    if split.lower().startswith(("dev", "val")):
        others = [path for path in others if path.stem.lower().startswith("test")]
    if split.lower().startswith("test") or not others:
        return set()
    texts = read_texts(_file(folder, "queries"), "queries")
    asked = {wording(texts[name]) for path in others for name in read_judgements(path) if name in texts}
    return {name for name, query in queries.items() if wording(query) in asked}


def without_own_text(run: Run, data: Collection) -> Run:
    """Where queries are also documents, a query that finds itself has found nothing."""

    def is_itself(query: str, name: str) -> bool:
        return (
            name == query
            and name not in data.judgements.get(query, {name: 0})
            and wording(data.corpus.get(name, "")).endswith(wording(data.queries[query]))
        )

    return {query: [hit for hit in hits if not is_itself(query, hit.id)] for query, hits in run.items()}


def read_corpus(path: Path) -> dict[str, str]:
    """From a BEIR folder, or from the file itself."""
    return read_texts(_file(path, "corpus") if path.is_dir() else path, "documents")


def read_texts(path: Path, what: str) -> dict[str, str]:
    texts: dict[str, str] = {}
    for place, _, found in read_rows(path, lambda row: {text_field(row, "id", "_id"): passage(row)}):
        if (name := next(iter(found))) in texts:
            raise SaltusError(f"{place} repeats the id {name!r}")
        texts |= found
    if not texts:
        raise SaltusError(f"{path} has no {what}")
    return texts


def passage(row: Mapping[str, Any]) -> str:
    body = text_field(row, "text", "paragraph_text", "contents")
    return f"{text_field(row, 'title')}: {body}" if row.get("title") else body


def read_judgements(path: Path) -> Judgements:
    found: Judgements = {}
    for place, line in _lines(path):
        cells = [cell.strip().strip('"') for cell in line.strip().split("\t")]
        if cells[-1].lower() == "score" or not any(cells):
            continue
        if len(cells) != 3 or not (grade := _number(cells[2])).is_integer():
            raise SaltusError(
                f"{place} should be a query's id, a document's id and a whole score, between tabs"
            )
        if found.setdefault(cells[0], {}).setdefault(cells[1], int(grade)) != grade:
            raise SaltusError(f"{place} gives {cells[1]!r} a second score for {cells[0]!r}; keep one")
    if not found:
        raise SaltusError(f"{path} has no judgements")
    return found


def read_run(path: Path, queries: Mapping[str, str]) -> Run:
    """It must rank for some of a split's `queries`."""
    found: dict[str, dict[str, float]] = {}
    for place, line in _lines(path):
        if len(cells := line.split()) != 6 or not math.isfinite(score := _number(cells[4])):
            raise SaltusError(f"{place} is not a line of a TREC run: query Q0 document rank score name")
        if cells[2] in (scores := found.setdefault(cells[0], {})):
            raise SaltusError(f"{place} repeats the document {cells[2]!r} for {cells[0]!r}")
        scores[cells[2]] = score
    if not found.keys() & queries.keys():
        raise SaltusError(f"{path} has none of the queries of this split; choose another split or file")
    return {
        query: sorted(map(Hit._make, scores.items()), key=lambda hit: -hit.score)
        for query, scores in found.items()
    }


def run_text(run: Run) -> str:
    lines = []
    for query, hits in run.items():
        for rank, (name, score) in enumerate(hits, start=1):
            if faulty := [own for own in (query, name) if own.split() != [own]]:
                raise SaltusError(f"a TREC run cannot hold the id {faulty[0]!r}; give it one without spaces")
            lines.append(f"{query} Q0 {name} {rank} {score!r} saltus\n")
    return "".join(lines)


def is_own_run(file: IO[bytes]) -> bool:
    """Whether `run_text` wrote all of it."""
    return all(len(cells := line.split()) == 6 and cells[1::4] == [b"Q0", b"saltus"] for line in file)


def _file(folder: Path, stem: str) -> Path:
    choices = [folder / (stem + suffix) for suffix in (".jsonl", ".jsonl.gz", ".parquet")]
    return next(filter(Path.is_file, choices), choices[0])


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    if not path.is_file():
        raise SaltusError(f"there is no file {path}")
    with path.open("rb") as file:
        for number, line in enumerate(text.lines(text.decoded(text.pieces(file), str(path))), start=1):
            if line.strip():
                yield f"{path}, line {number}", line


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan
