"""Snapshots of an environment that can `fork()`, from which a branch starts with no step replayed."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from saltus.envs.contract import Observation, Outcome
from saltus.envs.host import Host


@dataclass
class Snapshots:
    """The snapshots that an episode saves for its branches as it is played."""

    opening: Observation = field(default_factory=lambda: Observation(""))
    instructions: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    outcomes: list[Outcome] = field(default_factory=list)
    copies: dict[int, Any] = field(default_factory=dict)
    """A copy of the environment as it was before each step."""


class CopyOf:
    """A factory for a `Host`, which forks a saved environment."""

    def __init__(self, env: Any) -> None:
        self.env, self.instant = env, getattr(env, "instant", False)

    def __call__(self) -> Any:
        return self.env.fork()


async def close_copies(trails: Iterable[Snapshots], deadline: float) -> None:
    for env in (env for snapshots in trails for env in snapshots.copies.values() if hasattr(env, "close")):
        async with Host(lambda copy=env: copy, deadline):  # type: ignore[misc]
            pass
