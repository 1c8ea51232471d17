"""An OpenEnv server. An episode is one WebSocket connection, since its HTTP routes keep no state."""

import asyncio
import json
from contextlib import suppress
from typing import Any, Literal

from saltus.envs.adapters.games import at_least_one
from saltus.envs.contract import Observation, Outcome
from saltus.errors import SaltusError, describe, unknown
from saltus.extras import require
from saltus.records import Task

PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6)
"""The seconds between retries at a full server, which may still be closing the last episode."""


class OpenEnv:
    """The reply goes into the action's `action_field`; with none, the model writes the action as JSON.

    The other fields name parts of the observation. With no `text_field`, all but its metadata is shown.
    `errors` says whose fault it is when the server's `step` raises. `options` go to its `reset`.
    """

    concurrency = 1  # A server's default capacity.
    imports = ("websockets",)

    def __init__(
        self,
        url: str,
        action_field: str | None = None,
        text_field: str | None = None,
        choices_field: str | None = None,
        state_field: str | None = None,
        instructions: str | None = None,
        options: dict[str, Any] | None = None,
        max_steps: int = 50,
        errors: Literal["policy", "server"] = "policy",
        side_effects: bool = False,
    ) -> None:
        require("openenv", "websockets")
        at_least_one(max_steps=max_steps)
        if not url.startswith(("ws://", "wss://", "http://", "https://")):
            raise SaltusError(f"env.url starts with ws://, wss://, http:// or https://, and {url!r} does not")
        url = "ws" + url.removeprefix("http") if url.startswith("http") else url
        self.url = url.rstrip("/").removesuffix("/ws") + "/ws"
        self.action_field, self.fields = action_field, (text_field, choices_field, state_field)
        self.instructions, self.options, self.max_steps = instructions, options or {}, max_steps
        self.errors, self.side_effects = errors, side_effects
        self.socket: Any = None
        self.steps, self.rewards = 0, list[float]()

    async def reset(self, task: Task, seed: int) -> Observation:
        from websockets.asyncio.client import connect
        from websockets.exceptions import InvalidHandshake

        for pause in PAUSES:
            try:
                # A trainer may be too busy to answer a ping, and has deadlines of its own.
                self.socket = await connect(self.url, ping_interval=None, max_size=2**26)
            except (OSError, InvalidHandshake) as error:
                raise SaltusError(f"no OpenEnv server answers at {self.url} ({describe(error)})") from None
            fault, data = await self._ask("reset", {"seed": seed % 2**31, **self.options})
            if not fault:
                self.observation = self._look(data["observation"])
                return self.observation
            if fault != "CAPACITY_REACHED":
                raise SaltusError(f"the server's reset gave {fault}: {data['message']}")
            await self.socket.close()
            await asyncio.sleep(pause)
        raise SaltusError("the server is full; raise its max_concurrent_envs, or lower rollout.concurrency")

    async def step(self, action: str) -> Outcome:
        self.steps += 1
        sent = {self.action_field: action} if self.action_field else _json_object(action)
        if sent is None:
            return self._refuse("Write the action as one JSON object.")
        fault, data = await self._ask("step", sent)
        if fault == "VALIDATION_ERROR":
            faults = data.get("errors", [])
            why = "; ".join(f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in faults)
            if self.action_field and any(error["type"] in ("missing", "extra_forbidden") for error in faults):
                raise SaltusError(f"env.action_field does not fit the server's action ({why})")
            return self._refuse(f"Invalid action. {why}")
        if fault == "EXECUTION_ERROR" and self.errors == "policy":
            return self._refuse(f"Invalid action. {data['message']}")
        if fault:
            raise SaltusError(f"the server's step gave {fault}: {data['message']}")
        self.observation, reward, done = self._look(data["observation"]), data["reward"], data["done"]
        self.rewards += [] if reward is None else [reward]
        # Servers send null for a step with no reward. A game that ends with no number at all is unscored.
        reward = None if done and not self.rewards else reward or 0.0
        return Outcome(self.observation, reward, done, not done and self.steps >= self.max_steps)

    async def close(self) -> None:
        from websockets.exceptions import ConnectionClosed

        if self.socket:
            with suppress(ConnectionClosed):  # The server hangs up once it has room for the next episode.
                await self.socket.send(json.dumps({"type": "close"}))
                await self.socket.wait_closed()

    async def _ask(self, kind: str, data: dict[str, Any]) -> tuple[str | None, Any]:
        """Send a request. Return the error's code, if any, and the reply's data."""
        from websockets.exceptions import ConnectionClosed

        with suppress(ConnectionClosed):  # A full server says so and hangs up, perhaps before we have spoken.
            await self.socket.send(json.dumps({"type": kind, "data": data}))
        answer = json.loads(await self.socket.recv())
        return answer["data"]["code"] if answer["type"] == "error" else None, answer["data"]

    def _refuse(self, why: str) -> Outcome:
        observation = Observation(why, self.observation.choices, self.observation.state)
        return Outcome(observation, truncated=self.steps >= self.max_steps, valid=False)

    def _look(self, observation: dict[str, Any]) -> Observation:
        for name in filter(None, self.fields):
            if name not in observation:
                raise unknown("field of the server's observation", name, observation)
        text, choices, state = self.fields
        shown = {name: value for name, value in observation.items() if name not in ("metadata", state)}
        return Observation(
            _as_text(observation[text] if text else shown),
            [_as_text(choice) for choice in observation[choices] or ()] or None if choices else None,
            _as_text(observation[state]) if state else None,
        )


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _json_object(text: str) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        return value if isinstance(value, dict) else None
    return None
