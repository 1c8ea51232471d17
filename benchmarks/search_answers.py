"""Checks the `search` environment's scoring on a file of questions, and measures BM25's evidence recall.

    python benchmarks/search_answers.py FILE [--corpus FILE] [--json]

The figures in the docs are for 100 questions of MuSiQue (github.com/StonyBrookNLP/musique, CC BY 4.0): the
sample data/musique_train.json of github.com/OSU-NLP-Group/HippoRAG, branch legacy.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean
from typing import get_args

from saltus import Task
from saltus.envs import Split
from saltus.envs.search import Search


def signals(env: Search, task: Task, *actions: str) -> dict[str, float]:
    env.reset(task, 0)
    return dict([env.step(action) for action in actions][-1].signals)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--corpus", type=Path)
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    arguments = parser.parse_args()
    env = Search(arguments.file, corpus=arguments.corpus)
    tasks = [task for split in get_args(Split) for task in env.tasks(split)]
    played = {
        "reference": [signals(env, t, f"answer {answer}") for t in tasks for answer in t.data["answers"]],
        "empty": [signals(env, task, "answer") for task in tasks],
    }
    results: dict[str, float] = {"questions": len(tasks), "references": len(played["reference"])}
    for name, scores in played.items():
        results |= {f"{name} {key}": fmean(score[key] for score in scores) for key in ("exact_match", "f1")}
    if supported := [task for task in tasks if task.data["evidence"]]:
        for k in (1, 3, 5, 10):
            env.results = k
            asked = [(task, "search " + " ".join(task.data["question"].split())) for task in supported]
            recalls = [signals(env, task, query, "answer")["evidence_recall"] for task, query in asked]
            results[f"evidence recall at {k}"] = fmean(recalls)
    print(json.dumps(results) if arguments.json else "\n".join(f"{k:24}{v:.4g}" for k, v in results.items()))


if __name__ == "__main__":
    main()
