"""Time and peak memory of `saltus credit` on a large log in which a task's episodes are far apart."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

TRIALS, TURNS = 8, 15
WORDS = "flight booking seat cabin refund baggage payment passenger economy business cancel change"


def conversation(task: int, trial: int) -> dict[str, Any]:
    rng = random.Random(f"{task} {trial}")
    messages: list[dict[str, Any]] = [{"role": "user", "content": f"Help me with booking {task}."}]
    for turn in range(TURNS):
        choice = rng.randrange(2)
        call = {
            "id": f"call_{rng.getrandbits(64)}",
            "function": {"name": "look_up", "arguments": f"[{choice}]"},
        }
        answer = " ".join(random.Random(f"{task} {turn} {choice}").choices(WORDS.split(), k=100))
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": answer}]
    return {"task_id": task, "trial": trial, "reward": rng.randrange(2), "messages": messages}


def pieces(size: float, shape: str) -> Iterator[str]:
    tasks = max(1, round(size / TRIALS / len(json.dumps(conversation(0, 0)))))
    records = (json.dumps(conversation(task, trial)) for trial in range(TRIALS) for task in range(tasks))
    if shape == "lines":
        yield from (record + "\n" for record in records)
        return
    yield '{"results": [' if shape == "object" else "["
    yield from (("," if i else "") + record for i, record in enumerate(records))
    yield "]}" if shape == "object" else "]"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=1024)
    parser.add_argument("--shape", choices=("array", "object", "lines"), default="array")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log.json"
        with log.open("w") as file:
            file.writelines(pieces(arguments.megabytes * 2**20, arguments.shape))
        start = time.perf_counter()
        child = subprocess.Popen([sys.executable, "-m", "saltus", "credit", log, "--out", f"{log}l"])
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit("saltus credit failed")
        result = {
            "log_mib": round(log.stat().st_size / 2**20),
            "peak_mib": round(usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)),
            "seconds": round(time.perf_counter() - start),
            "cpu_seconds": round(usage.ru_utime + usage.ru_stime),
        }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
