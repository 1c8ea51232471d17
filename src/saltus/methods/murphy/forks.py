"""MURPHY's forking rule: expand failed attempts, breadth first."""

import itertools
import math

import numpy as np
from pydantic import PositiveInt

from saltus.errors import SaltusError
from saltus.rollout.tree import Plans, Tree


def failed_attempts(tree: Tree, width: PositiveInt = 4, score: str = "") -> Plans:
    """MURPHY: level by level, give a failed attempt `width` next attempts, the most promising first.

    Promise is the attempt's reward, or the environment's signal `score` if that is named.
    """
    yield tree.fresh(tree.roots)
    signals = {name for episode in tree.sound for step in episode.steps for name in step.signals}
    if score and score not in signals and any(episode.steps[0].valid for episode in tree.sound):
        raise SaltusError(f"source.forks.score is {score!r}, and the environment gives no such signal")
    for turn in itertools.count(1):
        if all(len(episode.steps) <= turn for episode in tree.sound):
            return
        failed = [episode for episode, step in tree.sampled_turns() if step == turn]
        if not failed:
            continue  # As at an opponent's turn.
        last = [episode.steps[turn - 1] for episode in failed]
        promise = [(step.signals.get(score) if score else step.reward) or 0.0 for step in last]
        levels = max(len(episode.steps) for episode in failed) - turn
        order = np.argsort(np.negative(promise), kind="stable")
        wanted = [failed[i] for i in order for _ in range(width - 1)]
        yield [tree.fork(episode, turn) for episode in wanted[: math.ceil(tree.room / levels)]]
