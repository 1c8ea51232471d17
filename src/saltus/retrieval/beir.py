"""Reading BEIR's data sets, and reading and writing TREC run files."""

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
"""The qrels: for each query, the grades of documents. A grade above 0 is relevant."""
Run = Mapping[str, Sequence[Hit]]
"""A TREC run: the ranked documents for each query's id."""


class Collection(NamedTuple):
    """One split of a data set."""

    corpus: dict[str, str]
    queries: dict[str, str]
    """The queries that the split has judgements for."""
    judgements: Judgements

    def without(self, names: Container[str]) -> "Collection":
        """The collection without the queries that have these ids."""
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
    """The ids of the training `queries` whose text is also that of a query in a held-out split.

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
    held_out_texts = {
        wording(texts[name]) for path in others for name in read_judgements(path) if name in texts
    }
    return {name for name, query in queries.items() if wording(query) in held_out_texts}


def without_own_text(run: Run, data: Collection) -> Run:
    """The run without each query's hit on itself, for data sets whose queries are also documents."""

    def is_itself(query: str, name: str) -> bool:
        return (
            name == query
            and name not in data.judgements.get(query, {name: 0})
            and wording(data.corpus.get(name, "")).endswith(wording(data.queries[query]))
        )

    return {query: [hit for hit in hits if not is_itself(query, hit.id)] for query, hits in run.items()}


def read_corpus(path: Path) -> dict[str, str]:
    """The documents by id, from a BEIR folder or from the corpus file itself."""
    return read_texts(_file(path, "corpus") if path.is_dir() else path, "documents")


def read_texts(path: Path, what: str) -> dict[str, str]:
    texts: dict[str, str] = {}
    for place, _, fields in read_rows(
        path, lambda row: {"id": text_field(row, "id", "_id"), "text": passage(row)}
    ):
        name = fields["id"]
        if name in texts:
            raise SaltusError(f"{place} repeats the id {name!r}")
        texts[name] = fields["text"]
    if not texts:
        raise SaltusError(f"{path} has no {what}")
    return texts


def passage(row: Mapping[str, Any]) -> str:
    body = text_field(row, "text", "paragraph_text", "contents")
    return f"{text_field(row, 'title')}: {body}" if row.get("title") else body


def read_judgements(path: Path) -> Judgements:
    judgements: Judgements = {}
    for place, line in _lines(path):
        cells = [cell.strip().strip('"') for cell in line.strip().split("\t")]
        if cells[-1].lower() == "score" or not any(cells):
            continue
        grade = _number(cells[-1])
        if len(cells) != 3 or not grade.is_integer():
            raise SaltusError(
                f"{place} should be a query's id, a document's id and a whole score, between tabs"
            )
        if judgements.setdefault(cells[0], {}).setdefault(cells[1], int(grade)) != grade:
            raise SaltusError(f"{place} gives {cells[1]!r} a second score for {cells[0]!r}; keep one")
    if not judgements:
        raise SaltusError(f"{path} has no judgements")
    return judgements


def read_run(path: Path, queries: Mapping[str, str]) -> Run:
    """Read a TREC run file, which must rank documents for at least one of `queries`."""
    run: dict[str, dict[str, float]] = {}
    for place, line in _lines(path):
        cells = line.split()
        if len(cells) != 6 or not math.isfinite(_number(cells[4])):
            raise SaltusError(f"{place} is not a line of a TREC run: query Q0 document rank score name")
        query, _, document, _, score, _ = cells
        if document in run.setdefault(query, {}):
            raise SaltusError(f"{place} repeats the document {document!r} for {query!r}")
        run[query][document] = float(score)
    if not run.keys() & queries.keys():
        raise SaltusError(f"{path} has none of the queries of this split; choose another split or file")
    return {
        query: sorted(map(Hit._make, scores.items()), key=lambda hit: -hit.score)
        for query, scores in run.items()
    }


def run_text(run: Run) -> str:
    """The text of a TREC run file."""
    lines = []
    for query, hits in run.items():
        for rank, (name, score) in enumerate(hits, start=1):
            if faulty := [key for key in (query, name) if key.split() != [key]]:
                raise SaltusError(f"a TREC run cannot hold the id {faulty[0]!r}; give it one without spaces")
            lines.append(f"{query} Q0 {name} {rank} {score!r} saltus\n")
    return "".join(lines)


def is_own_run(file: IO[bytes]) -> bool:
    """Whether `run_text` wrote every line of a file."""
    return all(len(cells) == 6 and cells[1::4] == [b"Q0", b"saltus"] for cells in map(bytes.split, file))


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
