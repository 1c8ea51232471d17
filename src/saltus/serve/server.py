"""The HTTP server. It runs on the episodes' event loop, so the model never blocks it."""

import asyncio
import json
import logging
import socket
from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from saltus.errors import locate
from saltus.serve.access import authorize
from saltus.serve.answers import Answer, Completion
from saltus.serve.protocol import ApiError, Chat

log = logging.getLogger("saltus")

BODY_BYTES = 2 * 2**20


class Service(Protocol):
    """What answers a server's requests."""

    @property
    def name(self) -> str: ...

    async def answer(self, chat: Chat, on_partial: Callable[[Answer], None], retry: bool) -> Answer:
        """Answer a request, passing partial answers to `on_partial`. It is cancelled if the client leaves."""


class Server:
    """Serves the chat API. `find` maps the path parameters in `prefix` to the service that answers there."""

    def __init__(self, find: Callable[..., Service], prefix: str = "", key: str | None = None) -> None:
        self._find, self._key = find, key
        self._tasks: set[asyncio.Task[Answer]] = set()
        self._app = app = FastAPI(openapi_url=None, dependencies=[Depends(self._authorize)])
        app.get(f"{prefix}/v1/models")(self._models)
        app.post(f"{prefix}/v1/chat/completions")(self._chat)
        for kind in (ApiError, HTTPException, ClientDisconnect):
            app.add_exception_handler(kind, _error_response)

    async def run(self, listener: socket.socket) -> None:
        """Serve until cancelled. There is no access log, since a path can be a secret."""
        server = uvicorn.Server(
            uvicorn.Config(self._app, log_config=None, access_log=False, lifespan="off", ws="none")
        )
        serving = asyncio.create_task(server.serve([listener]))
        try:
            await asyncio.shield(serving)
        finally:
            server.should_exit = True
            for task in self._tasks:
                task.cancel()
            await asyncio.wait([serving], timeout=2)

    async def _authorize(self, request: Request) -> None:
        authorize(request.headers, self._key)

    async def _models(self, request: Request) -> Response:
        name = self._find(**request.path_params).name
        listed = {"id": name, "object": "model", "created": 0, "owned_by": "saltus"}
        return JSONResponse({"object": "list", "data": [listed]})

    async def _chat(self, request: Request) -> Response:
        service, chat = self._find(**request.path_params), Chat.read(await _body(request))
        retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # OpenAI's clients send this.
        updates: asyncio.Queue[Answer | None] = asyncio.Queue()
        task = asyncio.create_task(service.answer(chat, updates.put_nowait, retry))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: updates.put_nowait(None))
        # After the body, all that can be received is that the client has gone.
        asyncio.ensure_future(request.receive()).add_done_callback(lambda _: task.cancel())
        completion, first = Completion(chat), await updates.get()
        if first is None:
            answer = _result(task)  # Nothing has been sent, so a refusal can still have its status.
            if not chat.stream:
                return JSONResponse(completion.body(answer))

        async def events(latest: Answer | None) -> AsyncIterator[str]:
            yield _events(completion.first_chunks())
            while latest:
                yield _events(completion.next_chunks(latest))
                latest = await updates.get()
            try:
                yield _events(completion.last_chunks(_result(task))) + "data: [DONE]\n\n"
            except ApiError as refusal:
                yield _events([refusal.body])

        return StreamingResponse(events(first), media_type="text/event-stream")


async def _body(request: Request) -> bytes:
    """A request's body. Its size is checked as it arrives, since a chunked body declares no length."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > BODY_BYTES:
            raise ApiError(f"a request may have at most {BODY_BYTES // 2**20} MiB", status=413)
    return bytes(body)


def _result(task: asyncio.Task[Answer]) -> Answer:
    if task.cancelled():
        raise ApiError("the server is stopping", status=503)
    error = task.exception()
    if error and not isinstance(error, ApiError):
        log.warning("a request failed with %s", locate(error))
        raise ApiError("the request failed; the server's log says why", status=500)
    return task.result()


def _events(chunks: list[dict[str, Any]]) -> str:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)


async def _error_response(request: Request, error: Exception) -> Response:
    if not isinstance(error, ApiError):
        routes = "this server has only POST /v1/chat/completions and GET /v1/models"
        error = ApiError(routes, status=getattr(error, "status_code", 400))
    return JSONResponse(error.body, error.status)
