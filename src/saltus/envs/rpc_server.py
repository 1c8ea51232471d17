"""An RPC server that hosts many environment instances for another process. It needs no torch."""

import asyncio
import os
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from saltus import parts, subprocesses
from saltus.envs import wire
from saltus.envs.host import EnvironmentFailure, Host
from saltus.envs.processes import Isolated
from saltus.errors import blame
from saltus.rpc import RpcServer


class Kind(NamedTuple):
    """An environment's specification. `name` is as `parts.load` takes it."""

    name: str
    settings: Mapping[str, Any]
    python: str | None
    isolated: bool


class EnvWorker(RpcServer):
    """Makes, calls and closes instances by key. Its replies are encoded by `wire`."""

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
            return wire.failure(failure.ending, str(failure))
        return wire.answer(wire.methods_of(host.env), host.env)

    async def call(self, key: str, method: str, *arguments: Any) -> bytes:
        """Call a method of an instance, with no deadline, since the caller enforces one."""
        if not (host := self._hosts.get(key)):
            return wire.failure(
                "error", "the environment's worker was started again, and has lost this episode"
            )
        try:
            return wire.answer(await host.call(method, *arguments, patient=True), host.env)
        except EnvironmentFailure as failure:
            return wire.failure(failure.ending, str(failure))
        except TypeError as error:
            return wire.failure("error", f"the environment's {method} {blame(error)}")

    async def close(self, key: str) -> None:
        if host := self._hosts.pop(key, None):
            await host.__aexit__(None, None, None)

    async def finish(self) -> None:
        await asyncio.gather(*map(self.close, list(self._hosts)))
        with subprocesses.dismissed():
            pass
