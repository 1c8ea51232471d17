"""Connects to an MCP server, and wraps its tools."""

import asyncio
import json
from functools import partial
from typing import Any

from saltus import subprocesses
from saltus.endpoint import Unavailable
from saltus.envs.tools.functions import Tool, ToolError
from saltus.errors import SaltusError, describe
from saltus.extras import require


def is_server(source: object) -> bool:
    """Tell whether a source is an MCP server: a URL, a command, or an object of the `mcp` package."""
    return isinstance(source, str | list) or any(
        c.__module__.startswith("mcp.") for c in type(source).__mro__
    )


class Connection:
    """An MCP client, which has its own asyncio task since it must be entered and exited in the same one."""

    def __init__(self, server: Any) -> None:
        require("mcp", "mcp")
        from mcp import StdioServerParameters

        if isinstance(server, list):
            server = StdioServerParameters(command=str(server[0]), args=list(map(str, server[1:])))
        if isinstance(server, StdioServerParameters):
            server = server.model_copy(update={"env": {**(server.env or {}), **subprocesses.mark()}})
        self._server, self._leave = server, asyncio.Event()
        self.listed: asyncio.Future[list[Tool]] = asyncio.get_running_loop().create_future()
        self._holder = asyncio.create_task(self._hold())

    async def _hold(self) -> None:
        from mcp import Client

        try:
            async with Client(self._server) as self._client:
                page = await self._client.list_tools()
                tools = list(page.tools)
                while page.next_cursor:
                    page = await self._client.list_tools(cursor=page.next_cursor)
                    tools += page.tools
                self.listed.set_result(
                    [
                        Tool(t.name, t.description or "", t.input_schema, partial(self._bind, t.name))
                        for t in tools
                    ]
                )
                await self._leave.wait()
        except Exception as error:  # Once it has listed its tools, the next call reports the loss.
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if not self.listed.done():
                message = f"an MCP server did not start ({describe(error):.200}); check its command or URL"
                self.listed.set_exception(SaltusError(message))

    def _bind(self, name: str, arguments: dict[str, Any]) -> partial[Any]:
        return partial(self._call, name, arguments)

    async def _call(self, name: str, arguments: dict[str, Any]) -> str:
        from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

        lost = Unavailable(f"the MCP server of {name} has gone")
        if self._holder.done():
            raise lost
        try:
            result = await self._client.call_tool(name, arguments)
        except (ConnectionClosedError, SessionNotFoundError):
            raise lost from None
        parts = [getattr(getattr(p, "resource", p), "text", f"[{p.type} left out]") for p in result.content]
        text = "\n".join(parts) if parts else json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise ToolError(text)
        return text

    async def close(self) -> None:
        self._leave.set()
        if not self.listed.done() or self.listed.cancelled():  # It is stuck on its way in.
            self._holder.cancel()
        await asyncio.wait([self._holder])
