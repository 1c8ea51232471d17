"""Times the inverted index on synthetic passages, and checks its answers against brute force.

    python benchmarks/large_index.py [--passages 1000000] [--queries 200] [--json]

Terms follow Zipf's law over 49,152 entries, and weights are log-normal. A passage has about 120 terms and a
query about 30, and the two share about 1.4 (what papers on SPLADE call FLOPS). Times are for the best 100,
with the index in the page cache, and leave out the encoding of the query.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy import sparse

from saltus.retrieval.inverted import BLOCK, SCALE, InvertedIndex, write_index

VOCABULARY, K, CHECKED = 49152, 100, 10
SHARES = np.cumsum(1 / (np.arange(VOCABULARY) + 20))


def vectors(count: int, terms: int, seed: int) -> sparse.csr_array:
    rng = np.random.default_rng(seed)
    rows = np.repeat(np.arange(count), rng.gamma(8, terms / 8, count).astype(int) + 1)
    columns = np.searchsorted(SHARES, rng.random(len(rows)) * SHARES[-1])
    places = (rows.astype(np.int32), columns.astype(np.int32))
    table = sparse.csr_array((np.ones(len(rows), np.float32), places), (count, VOCABULARY))
    table.data = rng.lognormal(-0.6, 0.7, table.nnz).clip(0.01, 4).astype(np.float32)
    return table


def whole(table: sparse.csr_array) -> sparse.csr_array:
    return (table * SCALE).rint().astype(np.int64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--passages", type=int, default=1_000_000)
    parser.add_argument("--queries", type=int, default=200)
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    arguments = parser.parse_args()
    ids = list(map(str, range(arguments.passages)))

    def block(run: slice) -> sparse.csr_array:
        return vectors(len(ids[run]), 132, run.start + 1)

    queries, times, processor, rankings = vectors(arguments.queries, 31, 0), [], [], []
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        write_index(path := Path(folder, "index"), ids, block, "synthetic", "synthetic")
        built, index = time.perf_counter() - began, InvertedIndex(path, "synthetic")
        for query in (queries[[i]] for i in range(arguments.queries)):
            began, used = time.perf_counter(), time.process_time()
            rankings.append(index.top(query, K))
            times.append(1000 * (time.perf_counter() - began))
            processor.append(1000 * (time.process_time() - used))
        lengths = np.zeros(VOCABULARY)
        lengths[index.terms] = np.diff(index.offsets)
        size = index.size
    checked = whole(queries[:CHECKED]).T.toarray()
    scores = np.concatenate([whole(block(slice(i, i + BLOCK))) @ checked for i in range(0, len(ids), BLOCK)])
    exact = [[str(i) for i in np.argsort(-column, kind="stable")[:K] if column[i]] for column in scores.T]
    results = {
        "passages": len(ids),
        "terms of a passage": lengths.sum() / len(ids),
        "terms of a query": queries.nnz / arguments.queries,
        "shared terms": lengths[queries.indices].sum() / arguments.queries / len(ids),
        "megabytes": size / 1e6,
        "seconds to build": built,
        **{f"ms at {share}%": np.percentile(times, share) for share in (50, 95, 100)},
        **{f"processor ms at {share}%": np.percentile(processor, share) for share in (50, 95, 100)},
        "equals brute force": exact == [[hit.id for hit in hits] for hits in rankings[:CHECKED]],
    }
    print(json.dumps(results) if arguments.json else "\n".join(f"{k:24}{v:.7g}" for k, v in results.items()))


if __name__ == "__main__":
    main()
