"""Retrying an episode that raised or hung, and deciding whether the policy caused the failure.

The retry has the same replies. The policy is blamed only if it fails at the same action, the error does not
point to infrastructure, and an episode that worked before still works. The episode then ends as `crashed`,
and is trained on. Any other stays broken.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from saltus.records import Episode
from saltus.rollout.attempts import Attempt

Play = Callable[[Attempt], Awaitable[Episode]]

PAUSES = (0.0, 1.0)
"""The seconds to wait before each retry."""

# Errors are read as text, since that is how they come from other processes.
_RAISED = re.compile(r"\braised (\w+)")
_INFRASTRUCTURE = re.compile(
    "Connect|Timeout|Network|Socket|Protocol|Transport|HTTP|URL|SSL|gaierror|Unavailable|RateLimit|Server"
    "|Disconnect|ReadError|IncompleteRead|APIError|APIStatus|Authentication|OSError|BrokenPipe|Memory|Import|ModuleNotFound"
)
_VAGUE = ("RuntimeError", "Exception", "SystemExit", "CancelledError", "")
_NOT_ON_AN_ACTION = re.compile(r"environment's (expert|fork|reseed) |rollout\.episode_timeout")


async def with_retries(play: Play, attempt: Attempt) -> Episode:
    """Play until the episode does not break, the tries are spent, or the policy's action seems to blame."""
    episode = await play(attempt)
    for pause in PAUSES:
        if not episode.broken:
            break
        if pause:
            await asyncio.sleep(pause)
        retry = await play(attempt)
        if _is_suspect(episode):
            before, after = ([step.action for step in run.steps] for run in (episode, retry))
            if not retry.broken and after[: len(before)] != before:
                return episode  # Different replies prove nothing, and must not give a second chance.
            if _is_suspect(retry) and after == before:
                return retry
        episode = retry
    return episode


async def with_blame(play: Play, attempts: Sequence[Attempt], episodes: list[Episode]) -> list[Episode]:
    """Return the batch, with the failures that the policy caused marked as `crashed`."""
    if not any(map(_is_suspect, episodes)):
        return episodes
    worked = [attempt for attempt, episode in zip(attempts, episodes, strict=True) if _worked(episode)]
    if worked and (await play(replace(worked[-1], snapshots=None))).broken:
        return episodes
    return [
        _crashed(episode) if _is_suspect(episode) and (worked or _raised(episode) not in _VAGUE) else episode
        for episode in episodes
    ]


def _worked(episode: Episode) -> bool:
    return episode.ending in ("finished", "turn_limit") and bool(episode.steps)


def _raised(episode: Episode) -> str:
    """Return the name of the exception, if there was one."""
    match = _RAISED.search(episode.error or "")
    return match[1] if match else ""


def _is_suspect(episode: Episode) -> bool:
    """Say whether one of the model's replies could have caused the failure."""
    error = episode.error or ""
    if episode.ending not in ("error", "timeout") or not episode.steps or _NOT_ON_AN_ACTION.search(error):
        return False
    if episode.ending == "timeout" or "rollout.calls_per_turn" in error:
        return True
    exception = _raised(episode)
    return bool(exception) and not _INFRASTRUCTURE.search(exception)


def _crashed(episode: Episode) -> Episode:
    *earlier, last = episode.steps
    last = replace(last, reward=0.0, valid=False) if last.reward is None else last
    return replace(episode, steps=(*earlier, last), ending="crashed", success=False)
