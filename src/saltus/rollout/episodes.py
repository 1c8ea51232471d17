"""Playing attempts side by side, whoever the player is. A failure costs its episode, and no other."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from saltus.envs import Environment
from saltus.envs.host import EnvironmentFailure, is_our_cancellation
from saltus.errors import SaltusError, locate
from saltus.loop import side_by_side
from saltus.records import Episode, Parent
from saltus.rollout.attempts import Attempt
from saltus.rollout.game import EpisodeOver, Game
from saltus.rollout.settings import RolloutSettings


async def play_one(
    attempt: Attempt,
    make_env: Callable[[], Environment],
    settings: RolloutSettings,
    player: Callable[[Game], Awaitable[None]],
) -> Episode:
    game, fork = Game(make_env, attempt, settings), attempt.fork
    try:
        async with asyncio.timeout(settings.episode_timeout) as timer, game.host:
            await game.start()
            await player(game)
    except EpisodeOver:
        pass
    except EnvironmentFailure as failure:
        game.ending, game.error = failure.ending, str(failure)
    except BaseException as error:
        # A fault in the set-up, such as the chat template, would spoil later episodes too.
        if isinstance(error, SaltusError) or is_our_cancellation(error):
            raise
        late = f"the episode took over {settings.episode_timeout} s (rollout.episode_timeout)"
        game.ending, game.error = (
            ("timeout", late) if timer.expired() else ("error", f"the agent raised {locate(error)}")
        )
    return Episode(
        task_id=attempt.task.id,
        steps=game.all_steps(),
        final_observation=game.observation.content,
        final_state=game.observation.state,
        id=attempt.id,
        group=attempt.group,
        seed=attempt.seed,
        success=None if game.error else game.success,
        ending=game.ending or "finished",
        error=game.error,
        system=game.system,
        parent=Parent(fork.parent.id or "", "fork", fork.step) if fork else None,
        metadata=game.details,
    )


async def play_all(
    attempts: Sequence[Attempt],
    play: Callable[[Attempt], Awaitable[Episode]],
    concurrency: int,
    on_progress: Callable[[int, int], None],
) -> list[Episode]:
    """An episode for each attempt, in order."""
    episodes: dict[int, Episode] = {}
    waiting = enumerate(attempts)

    async def lane() -> None:
        # Nothing is awaited between one episode and the next, so the sampler never sees a lane empty.
        for index, attempt in waiting:
            episodes[index] = await play(attempt)
            on_progress(len(episodes), len(attempts))

    on_progress(0, len(attempts))
    await side_by_side(lane() for _ in range(min(concurrency, len(attempts))))
    if episodes and all(episode.broken for episode in episodes.values()):
        raise SaltusError(f"all {len(episodes)} episodes failed: {episodes[0].error}")
    return [episodes[index] for index in range(len(attempts))]
