"""Train on 2,000 episodes of `unruly.py`, and check the counts, the memory and what is left running."""

import argparse
import json
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import psutil
from unruly import FAILS, HANGS, fate_of

from saltus import logs
from saltus.seeds import derive
from saltus.train import train


def watch(sizes: list[tuple[float, float]], seen: set[psutil.Process], stop: threading.Event) -> None:
    while not stop.wait(0.2):
        with suppress(psutil.Error):
            descendants = psutil.Process().children(recursive=True)
            seen.update(descendants)
            trainer = psutil.Process().memory_info().rss
            sizes.append((trainer / 2**20, sum(child.memory_info().rss for child in descendants) / 2**20))


def main(arguments: list[str] | None = None) -> dict[str, object]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=50, help="of 40 episodes each")
    options = parser.parse_args(arguments)
    changes = {
        "model.name": "tiny",
        "env.name": f"{Path(__file__).with_name('unruly.py')}:Unruly",
        "rollout": {"tasks": 5, "group_size": 8, "step_timeout": 3, "concurrency": 8},
        "warmup.updates": 0,
        "train.updates": options.updates,
        "eval": {"tasks": 20, "every": 0},
    }
    sizes, seen, stop, start = [], set(), threading.Event(), time.monotonic()
    threading.Thread(target=watch, args=(sizes, seen, stop), daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        summary = train("lake", changes, out=folder, progress=True)
        stop.set()
        episodes = logs.read(Path(folder) / "episodes")
        rows = list(map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines()))
    due = {None: "finished"} | dict.fromkeys(HANGS, "timeout") | dict.fromkeys(FAILS, "error")
    endings = [due[fate_of(derive(episode.seed, episode.id))] for episode in episodes]
    quarters = [sizes[len(sizes) * n // 4 : len(sizes) * (n + 1) // 4] for n in range(4)]
    left = [p for p in seen if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    result = {
        "due": Counter(endings),
        "counted": {ending: sum(row[f"ended_{ending}"] for row in rows) for ending in set(due.values())},
        "misfiled": sum(episode.ending != ending for episode, ending in zip(episodes, endings, strict=True)),
        "trainer_mib_by_quarter": [round(fmean(trainer for trainer, _ in part)) for part in quarters],
        "children_mib_by_quarter": [round(fmean(children for _, children in part)) for part in quarters],
        "processes_seen": len(seen),
        # The watcher ends with this program.
        "processes_left": sum("subprocesses.py" not in " ".join(process.cmdline()) for process in left),
        "success": summary.after.success,
        "seconds": round(time.monotonic() - start),
    }
    print(json.dumps(result, indent=2))
    return result


if __name__ == "__main__":
    main()
