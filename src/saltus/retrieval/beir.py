"""BEIR's folders, and TREC's run files."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from saltus.errors import SaltusError, unknown
from saltus.logs.containers import text
from saltus.logs.datafiles import read_rows, text_field
from saltus.retrieval.index import Hit

log = logging.getLogger("saltus")

Judgements = dict[str, dict[str, int]]
"""For each query, the grades of documents. A grade above 0 is relevant."""
Run = Mapping[str, Sequence[Hit]]


class Collection(NamedTuple):
    corpus: dict[str, str]
    queries: dict[str, str]
    """Only those that the split judges."""
    judgements: Judgements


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
