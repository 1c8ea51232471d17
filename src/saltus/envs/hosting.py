"""Many instances of environments in one process, on behalf of another. It needs no torch."""

import asyncio
import os
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from saltus import children, parts
from saltus.batches import Answering
from saltus.envs import wire
from saltus.envs.host import EnvironmentFailure, Host
from saltus.envs.processes import Isolated
from saltus.envs.worker import ATTRIBUTES, METHODS
from saltus.errors import blame


class Kind(NamedTuple):
    """`name` is as `parts.load` takes it."""

    name: str
    settings: Mapping[str, Any]
    python: str | None
    isolated: bool


class EnvWorker(Answering):
    """Each answer is a result, a failure's ending and message, and the instance's attributes."""

    def __init__(self, deadline: float, home: str | None) -> None:
        super().__init__()
        os.environ.update({"HOME": home} if home else {})
        self._deadline = deadline
        self._makers: dict[str, Any] = {}
        self._hosts: dict[str, Host] = {}

    async def make(self, key: str, kind: Kind) -> bytes:
        if (label := repr(kind)) not in self._makers:
            part = None if kind.isolated else parts.load(kind.name, {}, "environment")
            self._makers[label] = (
                partial(part, **parts.settings(part, kind.settings)) if part else Isolated(*kind[:3])
            )
        try:
            host = self._hosts[key] = await Host(self._makers[label], self._deadline).__aenter__()
        except EnvironmentFailure as failure:
            return _failed(failure.ending, str(failure))
        return _answer([name for name in METHODS if host.has(name)], host)

    async def call(self, key: str, method: str, *arguments: Any) -> bytes:
        """The caller keeps the deadline."""
        if not (host := self._hosts.get(key)):
            return _failed("error", "the environment's worker was started again, and has lost this episode")
        try:
            return _answer(await host.call(method, *arguments, patient=True), host)
        except EnvironmentFailure as failure:
            return _failed(failure.ending, str(failure))
        except TypeError as error:
            return _failed("error", f"the environment's {method} {blame(error)}")

    async def close(self, key: str) -> None:
        if host := self._hosts.pop(key, None):
            await host.__aexit__(None, None, None)

    async def finish(self) -> None:
        await asyncio.gather(*map(self.close, list(self._hosts)))
        with children.dismissed():
            pass


def _answer(result: Any, host: Host) -> bytes:
    return wire.encode(
        [result, None, {name: getattr(host.env, name) for name in ATTRIBUTES if hasattr(host.env, name)}]
    )


def _failed(ending: str, message: str) -> bytes:
    return wire.encode([None, [ending, message], {}])
