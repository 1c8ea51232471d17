"""Giving up on an episode that has gone on too long."""

from saltus.rollout.hooks.turns import Hook, Turn
from saltus.rollout.replies import Reply


def stop_after(moves: int) -> Hook:
    async def hook(turn: Turn) -> Reply:
        if len(turn.env.steps) >= moves:
            turn.stop()
        return await turn.ask()

    return hook
