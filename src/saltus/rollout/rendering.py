"""Tokenising stored episodes: they get the calls that this model and agent would have made for them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from saltus.envs.log import Replay
from saltus.logs.preferences import CONTEXT
from saltus.records import Episode, Task
from saltus.rollout.arena import Arena, with_settings
from saltus.rollout.attempts import Attempt
from saltus.rollout.teachers import expert_play


def replaying(arena: Arena, episodes: Sequence[Episode], thoughts: bool) -> Arena:
    """Return an arena whose environment replays these episodes."""
    whole = with_settings(arena, max_turns=max(len(episode.steps) for episode in episodes))
    return replace(whole, make_env=partial(Replay, episodes, thoughts))


def rendered(arena: Arena, episodes: Sequence[Episode], thoughts: bool = False) -> list[Episode]:
    """Return the episodes with calls. One that overflows the context ends as `context_length`."""
    attempts = [Attempt(Task(stored.task_id, {"index": i}), 0, str(i)) for i, stored in enumerate(episodes)]
    # The replies are known, so no room need be kept for longer ones.
    arena = replace(with_settings(arena, reply_tokens=1), teacher=expert_play)
    return list(map(_with_calls, episodes, replaying(arena, episodes, thoughts).play(attempts)))


def _with_calls(stored: Episode, replayed: Episode) -> Episode:
    steps = tuple(
        replace(step, calls=replayed.steps[i].calls if i < len(replayed.steps) else (), advantage=None)
        for i, step in enumerate(stored.steps)
    )
    return replace(
        stored,
        steps=steps[stored.metadata.get(CONTEXT, 0) :],
        ending=stored.ending if replayed.ending == "finished" else replayed.ending,
        error=replayed.error,
        tokenizer=replayed.tokenizer,
        metadata={key: value for key, value in stored.metadata.items() if key != CONTEXT},
    )
