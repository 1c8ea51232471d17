"""Check that reference solutions score 1, and that empty answers score 0.

    python benchmarks/reference_solutions.py DATA [--sandboxes monty bubblewrap]

DATA holds files from two public repositories, both under the MIT licence:

- gsm8k/train.jsonl and gsm8k/test.jsonl: github.com/openai/grade-school-math, grade_school_math/data/
- humaneval/HumanEval.jsonl: github.com/openai/human-eval, data/HumanEval.jsonl.gz, unpacked
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

from saltus.envs.code import Code
from saltus.envs.math import Math
from saltus.envs.sandbox import SANDBOXES


def score(env: Code | Math, reply: Callable[[], str]) -> dict[str, float]:
    counts, began = {"passed": 0, "failed": 0, "unscored": 0}, time.perf_counter()
    for task in [*env.tasks("train"), *env.tasks("validation"), *env.tasks("test")]:
        env.reset(task, 0)
        outcome = env.step(reply())
        counts["unscored" if outcome.unscored else "passed" if outcome.success else "failed"] += 1
        if outcome.unscored or outcome.success != (reply == env.expert):
            print(f"{task.id}: {outcome.observation.content}", file=sys.stderr)
    return counts | {"seconds": round(time.perf_counter() - began, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sandboxes", nargs="+", choices=SANDBOXES, default=list(SANDBOXES))
    options = parser.parse_args()
    math = Math(options.data / "gsm8k/train.jsonl", options.data / "gsm8k/test.jsonl")
    results = {"gsm8k": {"reference": score(math, math.expert), "empty": score(math, str)}}
    for sandbox in options.sandboxes:
        code = Code(options.data / "humaneval/HumanEval.jsonl", sandbox=sandbox)
        replies = {"reference": code.expert, "empty": str, "empty body": lambda: "pass"}
        results[f"humaneval in {sandbox}"] = {name: score(code, reply) for name, reply in replies.items()}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
