"""How an update holds up with ten times the episodes, with slow environments, and beside a busy program."""

import asyncio
import json
import random
import subprocess
import sys
import time
import timeit
from dataclasses import replace

from saltus_side import load
from workloads import WORKLOADS, in_child, peak_megabytes

from saltus.envs import Outcome
from saltus.envs.house import House


class SlowHouse(House):
    """A house in which each step takes 0 to 2 seconds, from an RNG of its own for each episode."""

    def reseed(self, seed: int) -> None:
        self.delays = random.Random(seed)

    async def step(self, action: str) -> Outcome:
        await asyncio.sleep(self.delays.uniform(0, 2))
        return super().step(action)


def one_update(tasks: int) -> dict[str, float]:
    trainer = load(WORKLOADS["chat"], cache_tokens=4096)
    trainer.warm_up()
    start = time.perf_counter()
    trainer.learn(trainer.sample(tasks, 8))
    return {"seconds": time.perf_counter() - start, "megabytes": peak_megabytes()}


def more_episodes() -> None:
    few, many = (in_child(__file__, tasks) for tasks in (1, 10))
    print(f"80 episodes of chat against 8: {many['seconds'] / few['seconds']:.1f}x the time")
    print(*("  {seconds:.1f} s, {megabytes:.0f} MB".format(**result) for result in (few, many)))


def slow_environments() -> None:
    seconds = []
    for lock_step in (True, False):
        trainer = load(WORKLOADS["chat"], deterministic=lock_step)
        trainer.warm_up()
        trainer.arena = replace(trainer.arena, make_env=lambda: SlowHouse(max_steps=8))
        start = time.perf_counter()
        trainer.sample(2, 8)
        seconds.append(time.perf_counter() - start)
    print(f"With steps of 0 to 2 s, sampling is {seconds[0] / seconds[1]:.1f}x as fast as lock step")
    print(f"  {seconds[1]:.1f} against {seconds[0]:.1f} s")


def busy_neighbour() -> None:
    def seconds(deterministic: bool) -> float:
        trainer = load(WORKLOADS["revisit"], deterministic)
        trainer.warm_up()
        return timeit.timeit(lambda: trainer.learn(trainer.sample(8, 8)), number=3) / 3

    quiet = seconds(deterministic=False)
    with subprocess.Popen(
        [sys.executable, "-c", "import time\nwhile time.process_time() < 300: pass"]
    ) as neighbour:
        following, fixed = seconds(deterministic=False), seconds(deterministic=True)
        neighbour.kill()
    print(
        f"Beside a busy program: {following / quiet:.1f}x the time; with fixed threads, {fixed / quiet:.1f}x"
    )
    print(f"  {quiet:.1f}, {following:.1f} and {fixed:.1f} s")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(one_update(int(sys.argv[1]))))
    else:
        more_episodes()
        slow_environments()
        busy_neighbour()
