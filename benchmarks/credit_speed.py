"""Times each estimator that matches states exactly, or none, at two sizes.

    python benchmarks/credit_speed.py [--steps N] [--json]

The episodes are random walks of 20 steps among 40 states, in groups of 8.
"""

import argparse
import gc
import json
import random
import time

from saltus import Call, Episode, Step
from saltus.credit import estimator, methods

SETTINGS = {"g_ra": {"threshold": 0.5}}
LENGTH, GROUP, STATES = 20, 8, 40


def walks(steps: int, signals: set[str]) -> list[Episode]:
    rng, calls = random.Random(0), (Call((1,), (2, 3), "ss", signals={"value": (0.1, 0.2)}),)
    views = [f"You are in room {number}, and see a table, a shelf and a door." for number in range(STATES)]
    episodes = []
    for number in range(steps // LENGTH):
        place, taken, won = 0, [], rng.random() < 0.4
        for turn in range(LENGTH):
            move, measures = rng.choice((-1, 1, 2)), dict.fromkeys(signals, rng.random())
            reward = float(won and turn == LENGTH - 1)
            taken.append(Step(views[place], f"go {move}", reward, signals=measures, calls=calls))
            place = (place + move) % STATES
        episodes.append(Episode(str(number // GROUP), tuple(taken), views[place], success=won))
    return episodes


def seconds(name: str, episodes: list[Episode]) -> float:
    estimate, start = estimator(name, **SETTINGS.get(name, {})), time.perf_counter()
    estimate(episodes)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    arguments = parser.parse_args()
    timed = [method for method in methods() if method.name not in ("didpo", "gtpo")]  # These compare texts.
    episodes = walks(arguments.steps, {name for method in timed for name in method.signals})
    gc.collect()
    results = {}
    for method in timed:
        tenth = min(seconds(method.name, episodes[: len(episodes) // 10]) for _ in range(2))
        whole = seconds(method.name, episodes)
        results[method.name] = {"seconds_per_million": whole * 1e6 / arguments.steps, "growth": whole / tenth}
        line = (
            "{seconds_per_million:4.1f} s a million steps; ten times the steps, {growth:4.1f} times the time"
        )
        print(f"{method.name:9}", line.format(**results[method.name]), flush=True)
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
