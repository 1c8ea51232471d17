"""Times decoding, prefill and a whole free-text update, here and in another checkout, each at its defaults.

    mkdir /tmp/before && git archive COMMIT src benchmarks | tar x -C /tmp/before
    python benchmarks/decoding.py /tmp/before [--rounds N]

It needs a quiet machine. The two take turns, and the best time of each is kept.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from pathlib import Path
from typing import Any

from workloads import WORKLOADS, in_child

PROMPT_TOKENS = 128
STEPS = {1: 16, 16: 16, 64: 6}
"""For each batch size, how many decoding steps are timed."""


def decode(engine: Any, batch: int, steps: int) -> tuple[float, float]:
    """Seconds a token of prefill and of decoding, for random prompts that share nothing."""
    from saltus.engine.generation import Request

    rng, stamps = random.Random(batch), {}
    prompts = [tuple(rng.choices(range(100, 40_000), k=PROMPT_TOKENS)) for _ in range(batch)]

    def note(reply: tuple[int, ...]) -> None:
        stamps[len(reply)] = time.perf_counter()

    async def together() -> None:
        requests = [Request(prompt, seed, steps + 2) for seed, prompt in enumerate(prompts)]
        await asyncio.gather(*(engine.sample(request, note) for request in requests))

    engine.kv_cache.clear()
    engine.template.end_tokens = frozenset()  # So that the batch stays full.
    start = time.perf_counter()
    engine.run(together())
    return (stamps[1] - start) / (batch * PROMPT_TOKENS), (stamps[steps + 1] - stamps[1]) / (batch * steps)


def measure(checkout: str) -> dict[str, float]:
    sys.path.insert(0, str(Path(checkout, "src")))
    from saltus_side import load

    import saltus

    if not Path(saltus.__file__).is_relative_to(checkout):
        sys.exit(f"{checkout} has no src/saltus")
    workload = WORKLOADS["reasoning"]
    trainer = load(workload)
    trainer.warm_up()
    start = time.perf_counter()
    trainer.learn(trainer.sample(workload.tasks, workload.group_size))
    # The two sides may draw different replies, so the update is counted by the token as well.
    seconds = {"a whole free-text update": (time.perf_counter() - start) / trainer.engine.network.computed}
    for batch, steps in STEPS.items():
        seconds["prefill"], seconds[f"decoding, batch {batch}"] = decode(trainer.engine, batch, steps)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("other", type=Path, help="a folder with another version's src/ and benchmarks/")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--alone", action="store_true", help="time only that version, and print JSON")
    arguments = parser.parse_args()
    if arguments.alone:
        print(json.dumps(measure(str(arguments.other.resolve()))))
        return
    checkouts = (arguments.other, Path(__file__).parents[1])
    # Each version runs its own copy of this script, which knows its modules' names.
    commands = [(path / "benchmarks/decoding.py", path, "--alone") for path in checkouts]
    rounds = [[in_child(*command) for command in commands] for _ in range(arguments.rounds)]
    print(f"{'tokens a second':26}{'other':>8}{'this':>8}")
    for name in rounds[0][0]:
        other, this = (1 / min(times[name] for times in side) for side in zip(*rounds, strict=True))
        print(f"{name:26}{other:8.0f}{this:8.0f}{this / other:8.2f}x")


if __name__ == "__main__":
    main()
