"""Giving stored episodes the calls that this model and agent would have made for them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from saltus.envs.log import CONTEXT, Replay
from saltus.records import Episode, Task
from saltus.rollout.arena import Arena, adjusted
from saltus.rollout.attempts import Attempt
from saltus.rollout.teachers import expert_play


def replaying(arena: Arena, episodes: Sequence[Episode], thoughts: bool) -> Arena:
    whole = adjusted(arena, max_turns=max(len(episode.steps) for episode in episodes))
    return replace(whole, make_env=partial(Replay, episodes, thoughts))


def rendered(arena: Arena, episodes: Sequence[Episode], thoughts: bool = False) -> list[Episode]:
    """Steps that do not fit in the context get no calls, and their episode ends as `context_length`."""
    attempts = [Attempt(Task(own.task_id, {"index": at}), 0, str(at)) for at, own in enumerate(episodes)]
    # The replies are known, so no room need be kept for longer ones.
    arena = replace(adjusted(arena, reply_tokens=1), teacher=expert_play)
    played = replaying(arena, episodes, thoughts).play(attempts)
    return [
        replace(
            own,
            steps=tuple(
                replace(step, calls=again.steps[at].calls if at < len(again.steps) else (), advantage=None)
                for at, step in enumerate(own.steps)
            )[own.metadata.get(CONTEXT, 0) :],
            ending=own.ending if again.ending == "finished" else again.ending,
            error=again.error,
            tokenizer=again.tokenizer,
            metadata={key: value for key, value in own.metadata.items() if key != CONTEXT},
        )
        for own, again in zip(episodes, played, strict=True)
    ]
