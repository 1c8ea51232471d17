"""ALDEN on FairytaleQA (Xu et al. 2022; github.com/uci-soe/FairytaleQAData), given in BEIR's layout.

`text` trains with and without fetch. `vision` trains on PDF pages, with and without anchoring.
"""

import argparse
import json
import textwrap
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from scipy.stats import bootstrap

from saltus import Episode, logs
from saltus.cli.curate import curate
from saltus.parts import parse_assignments
from saltus.train import train

SMALL = {
    "model.top_layers": 20,  # With 6, the model does not learn to copy a question's words.
    "env": {"results": 1, "max_steps": 3},
    "rollout.reply_tokens": 20,
    "warmup": {"updates": 20, "episodes": 4, "learning_rate": 1.5e-3},
    "eval.every": 0,
}
TEXT = {"env.page_chars": 160, "train.updates": 6, "eval.tasks": 80}
VISION = {"rollout.tasks": 6, "warmup.updates": 14, "train.updates": 8, "eval.tasks": 2}
UNANCHORED = 1e-12  # A weight of 0 would turn off the measurement too.
PAGES = 10


def rows_of(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]


def curated(questions: Path, corpus: Path, out: Path) -> dict[str, str]:
    """Curate the questions, so that three in ten name their page. None is dropped for being easy."""
    file = out / "questions.jsonl"
    if not file.exists():
        curate(questions, corpus=corpus, out=file, top=0)
    return {"env.file": str(file), "env.corpus": str(corpus)}


def mean_of(episodes: list[Episode], signal: str) -> str:
    values = np.array([episode.steps[-1].signals.get(signal, 0.0) for episode in episodes])
    if len(set(values)) < 2:
        return f"{values[0]:.2f}" if len(values) else ""
    low, high = bootstrap([values], np.mean, method="percentile", random_state=0).confidence_interval
    return f"{values.mean():.2f} ({low:.2f} to {high:.2f})"


def text(data: Path, out: Path, changes: dict[str, Any], arms: list[str]) -> None:
    files = curated(data / "queries.jsonl", data / "corpus.jsonl", out)
    print(
        "| | Evidence recall | Page named | Not named | Precision | Pages read | Answer F1 |",
        "|---" * 7 + "|",
        sep="\n",
    )
    for arm in arms or ("fetch", "search"):
        settings = SMALL | TEXT | files | {"env.fetch": arm == "fetch"} | changes
        train("alden", settings, out=out / arm, resume=(out / arm).exists(), progress=True)
        for moment in ("before", "warmup", "after"):
            played = logs.read(out / arm / "held_out" / f"{moment}.jsonl")
            named, others = (
                [e for e in played if (e.metadata["kind"] == "page") == kind] for kind in (True, False)
            )
            cells = [mean_of(episodes, "evidence_recall") for episodes in (played, named, others)]
            cells += [mean_of(played, signal) for signal in ("evidence_precision", "pages_read", "f1")]
            print(f"| {arm}, {moment} | {' | '.join(cells)} |", flush=True)


def pdf_of(pages: list[str]) -> bytes:
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", b"", b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>"]
    for page in pages:
        lines = (f"<{line.encode('ascii', 'replace').hex()}>'" for line in textwrap.wrap(page, 70))
        drawn = f"BT /F 16 Tf 19 TL 30 770 Td {' '.join(lines)} ET"
        objects.append(f"<</Length {len(drawn)}>>stream\n{drawn}\nendstream".encode())
        frame = "/Parent 2 0 R/MediaBox[0 0 612 792]/Resources<</Font<</F 3 0 R>>>>"
        objects.append(f"<</Type/Page{frame}/Contents {len(objects)} 0 R>>".encode())
    kids = " ".join(f"{5 + 2 * i} 0 R" for i in range(len(pages)))
    objects[1] = f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>".encode()
    file, table = b"%PDF-1.4\n", b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(file)
        file += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    return (
        file
        + table
        + b"trailer<</Size %d/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF" % (len(objects) + 1, len(file))
    )


def vision(data: Path, out: Path, changes: dict[str, Any], arms: list[str]) -> None:
    """Train on two stories of ten pages. A hash splits the questions, so tests see the same pages."""
    stories = defaultdict(list)
    for row in sorted(rows_of(data / "corpus.jsonl"), key=lambda row: row["metadata"]["page"]):
        stories[row["metadata"]["doc_id"]].append(row["text"])
    chosen = [name for name in sorted(stories) if len(stories[name]) == PAGES][:2]
    pdfs = out / "pdfs"
    pdfs.mkdir(exist_ok=True)
    for name in chosen:
        (pdfs / f"{name}.pdf").write_bytes(pdf_of(stories[name]))
    asked = [row for row in rows_of(data / "queries.jsonl") if row["metadata"]["doc_id"] in chosen]
    lines = (json.dumps({**row["metadata"], "question": row["text"], "split": None}) + "\n" for row in asked)
    (out / "asked.jsonl").write_text("".join(lines))
    files = curated(out / "asked.jsonl", pdfs, out)
    print("| Weight of the anchor | KL on image tokens, by update | Mean of the later half |\n|---|---|---|")
    for arm in arms or ("0", "0.01", "1"):
        settings = SMALL | VISION | files | {"objective.anchor.weight": float(arm) or UNANCHORED} | changes
        train("alden_vision", settings, out=out / arm, resume=(out / arm).exists(), progress=True)
        curve = [row["observed_kl"] for row in rows_of(out / arm / "metrics.jsonl") if "observed_kl" in row]
        if not curve:
            raise SystemExit("no episode got as far as a page; raise warmup.updates")
        shown = ", ".join(f"{value:.2g}" for value in curve)
        print(f"| {arm} | {shown} | {fmean(curve[len(curve) // 2 :]):.2g} |", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["text", "vision"])
    parser.add_argument("data", type=Path, help="the folder with corpus.jsonl and queries.jsonl")
    parser.add_argument("--out", type=Path, required=True, help="the same command goes on where it stopped")
    parser.add_argument("--arms", nargs="+", default=[], help="fetch and search, or weights of the anchor")
    parser.add_argument("--set", action="append", default=[], help="change a key of the recipe")
    options = parser.parse_args(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    run = text if options.part == "text" else vision
    run(options.data, options.out, parse_assignments(options.set), options.arms)


if __name__ == "__main__":
    main()
