"""Playing attempts side by side, whoever the player is. An episode that breaks is played again."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from saltus.aio import gather
from saltus.envs import Environment
from saltus.envs.host import EnvironmentFailure, is_our_cancellation
from saltus.errors import SaltusError, locate
from saltus.records import Ending, Episode, Parent
from saltus.rollout.attempts import Attempt
from saltus.rollout.failures import with_blame, with_retries
from saltus.rollout.game import EpisodeOver, Game
from saltus.rollout.gates import Gates
from saltus.rollout.settings import RolloutSettings
from saltus.rollout.trails import close_copies


class EmptyBatch(SaltusError):
    """No episode of a batch is of any use, which points to a fault in the set-up."""

    def __init__(self, message: str, episodes: list[Episode]) -> None:
        super().__init__(message)
        self.episodes = episodes


class AllBroken(EmptyBatch):
    def __init__(self, episodes: list[Episode]) -> None:
        super().__init__(f"all {len(episodes)} episodes failed: {episodes[0].error}", episodes)


def check_unbroken(episodes: Sequence[Episode], but: Ending | None = None) -> None:
    """Which episodes break depends on how they go, so a rate of the others would mislead."""
    if broken := [episode for episode in episodes if episode.broken and episode.ending != but]:
        raise SaltusError(
            f"there is no result, since {len(broken)} of {len(episodes)} episodes broke on every try; "
            f"in the first, of task {broken[0].task_id!r}, {broken[0].error}"
        )


def check_any_works(episodes: list[Episode]) -> None:
    """Where nothing has worked yet, crashes throughout may as well be a bug, and give no rate."""
    if episodes and all(episode.broken or episode.ending == "crashed" for episode in episodes):
        raise AllBroken(episodes)


async def play_one(
    attempt: Attempt,
    make_env: Callable[[], Environment],
    settings: RolloutSettings,
    player: Callable[[Game], Awaitable[None]],
    gates: Gates | None = None,
) -> Episode:
    game, fork = Game(make_env, attempt, settings), attempt.fork
    if (trail := attempt.trail) and (trail.copies or trail.outcomes):  # From a try that broke.
        await close_copies([trail], settings.step_timeout)
        trail.copies, trail.outcomes = {}, []
    with (gates or Gates(settings)).passage() as enter:
        await enter("setting_up")
        try:
            async with asyncio.timeout(settings.episode_timeout) as timer, game.host:
                await game.start()
                await enter("playing")
                with suppress(EpisodeOver):
                    await player(game)
                if game.awaits_verdict:
                    await enter("scoring")
                    await game.verify()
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
    game.record_failure()
    parent = Parent(attempt.after, "chain") if attempt.after else None
    if fork:
        parent = Parent(fork.parent.id or "", "fork", *(fork.place if any(fork.place[1:]) else [fork.step]))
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
        parent=parent,
        metadata=game.details,
    )


async def play_all(
    attempts: Sequence[Attempt],
    play: Callable[[Attempt], Awaitable[Episode]],
    concurrency: int,
    on_progress: Callable[[int, int], None],
) -> list[Episode]:
    """An episode for each attempt, in order. One is broken only if it broke on every try."""
    episodes: dict[int, Episode] = {}
    starts = [index for index, attempt in enumerate(attempts) if not (index and attempt.after)]
    chains = itertools.pairwise([*starts, len(attempts)])

    async def lane() -> None:
        # Nothing is awaited between one episode and the next, so the sampler never sees a lane empty.
        for index in (index for start, end in chains for index in range(start, end)):
            episodes[index] = await with_retries(play, attempts[index])
            on_progress(len(episodes), len(attempts))

    on_progress(0, len(attempts))
    await gather(lane() for _ in range(min(concurrency, len(starts))))
    played = await with_blame(play, attempts, [episodes[index] for index in range(len(attempts))])
    if played and all(episode.broken for episode in played):
        raise AllBroken(played)
    if played and all(episode.ending == "context_length" and not episode.steps for episode in played):
        raise EmptyBatch(
            "no first prompt leaves room for a reply in the model's context; shorten it, "
            "lower rollout.reply_tokens, or raise rollout.context_tokens or engine.cache_tokens",
            played,
        )
    return played
