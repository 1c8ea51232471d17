"""ALDEN on FairytaleQA (Xu et al. 2022; github.com/uci-soe/FairytaleQAData), given in BEIR's layout.

`text` trains with and without fetch. `vision` trains on PDF pages, with and without anchoring.
"""

import argparse
import json
import textwrap
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import records
from intervals import difference, points

from saltus import logs
from saltus.cli.curate import curate
from saltus.credit.contract import Floats
from saltus.parts import parse_assignments
from saltus.train import train

SMALL = {
    "model.top_layers": 20,  # With 6, the model does not learn to copy a question's words.
    "env": {"results": 1, "max_steps": 3},
    "rollout.reply_tokens": 20,
    "warmup": {"updates": 20, "episodes": 4, "learning_rate": 1.5e-3},
    "eval.every": 0,
}
TEXT = {"rollout.reply_tokens": 20, "warmup.updates": 40, "critic.head_start": 5, "train.updates": 45}
TEXT |= {"eval.tasks": 200}
SHORT_PAGES = Path(__file__).with_name("short_pages.py")
SIGNALS = ("evidence_recall", "f1")
VISION = {"rollout.tasks": 6, "warmup.updates": 14, "train.updates": 8, "eval.tasks": 2}
UNANCHORED = 1e-12  # A weight of 0 would turn off the measurement too.
PAGES = 10


def curated(questions: Path, corpus: Path, out: Path) -> dict[str, str]:
    """Curate the questions, so that three in ten name their page. None is dropped for being easy."""
    file = out / "questions.jsonl"
    if not file.exists():
        curate(questions, corpus=corpus, out=file, top=0)
    return {"env.file": str(file), "env.corpus": str(corpus)}


def measures(log: Path) -> records.Row:
    """Return each measure of each test question."""
    played = sorted(logs.read(log), key=lambda episode: episode.task_id)
    row = {key: [round(e.steps[-1].signals.get(key, 0.0), 3) for e in played] for key in SIGNALS}
    row["opens_with_fetch"] = [int(e.steps[0].action.startswith("fetch")) for e in played]
    return row | {"names_its_page": [int(e.metadata["kind"] == "page") for e in played]}


def navigate(changes: dict[str, Any], out: Path) -> records.Row:
    train("alden", changes, out=out, resume=True)
    return {moment: measures(out / f"held_out/{moment}.jsonl") for moment in ("warmup", "after")}


def text(data: Path, out: Path, changes: dict[str, Any], arms: list[str], seeds: list[int]) -> None:
    arms, path, jobs = arms or ["fetch", "search"], out.resolve() / "navigation.jsonl", {}
    for seed, arm in product(seeds, arms):
        env = {"env.name": f"{SHORT_PAGES}:ShortPages", "env.folder": data, "env.fetch": arm == "fetch"}
        settings = TEXT | records.LAST_WEIGHTS | env | changes | {"seed": seed}
        jobs[f"{arm}/{seed}"] = partial(navigate, settings, path.with_suffix("") / f"{arm}/{seed}")
    done = records.finish(path, jobs)

    def column(arm: str, moment: str, key: str) -> Floats:
        return np.array([done[f"{arm}/{seed}"][moment][key] for seed in seeds], float)

    print(f"| % | Recall | Answer F1 | Fetches first: page named | Not named |\n{'|---' * 5}|")
    for arm, moment in product(arms, ("warmup", "after")):
        fetches, named = column(arm, moment, "opens_with_fetch"), column(arm, moment, "names_its_page")
        cells = [column(arm, moment, key).mean() for key in SIGNALS]
        cells += [(fetches * kind).sum() / max(kind.sum(), 1) for kind in (named, 1 - named)]
        print(f"| {arm}, {moment} | {' | '.join(f'{100 * cell:.1f}' for cell in cells)} |")
    pairs = [((arm, "after"), (arm, "warmup")) for arm in arms]
    for ours, other in pairs + [((arms[0], "after"), (arm, "after")) for arm in arms[1:]]:
        gains = (points(difference(column(*ours, key), column(*other, key)), "+") for key in SIGNALS)
        print(f"| {', '.join(ours)} less {', '.join(other)} | {' | '.join(gains)} | | |")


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
    for row in sorted(records.read_lines(data / "corpus.jsonl"), key=lambda row: row["metadata"]["page"]):
        stories[row["metadata"]["doc_id"]].append(row["text"])
    chosen = [name for name in sorted(stories) if len(stories[name]) == PAGES][:2]
    pdfs = out / "pdfs"
    pdfs.mkdir(exist_ok=True)
    for name in chosen:
        (pdfs / f"{name}.pdf").write_bytes(pdf_of(stories[name]))
    asked = [row for row in records.read_lines(data / "queries.jsonl") if row["metadata"]["doc_id"] in chosen]
    lines = (json.dumps({**row["metadata"], "question": row["text"], "split": None}) + "\n" for row in asked)
    (out / "asked.jsonl").write_text("".join(lines))
    files = curated(out / "asked.jsonl", pdfs, out)
    print("| Weight of the anchor | KL on image tokens, by update | Mean of the later half |\n|---|---|---|")
    for arm in arms or ("0", "0.01", "1"):
        settings = SMALL | VISION | files | {"objective.anchor.weight": float(arm) or UNANCHORED} | changes
        train("alden_vision", settings, out=out / arm, resume=(out / arm).exists(), progress=True)
        curve = [
            row["observed_kl"]
            for row in records.read_lines(out / arm / "metrics.jsonl")
            if "observed_kl" in row
        ]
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
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="for the part `text`")
    parser.add_argument("--set", action="append", default=[], help="change a key of the recipe")
    options = parser.parse_args(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    run = partial(text, seeds=options.seeds) if options.part == "text" else vision
    run(options.data, options.out, parse_assignments(options.set), options.arms)


if __name__ == "__main__":
    main()
