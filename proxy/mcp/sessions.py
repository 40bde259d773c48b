"""The agent's side of one server: the SDK's streamable HTTP, with a session for each client."""

import asyncio
import secrets
from collections.abc import Mapping
from typing import Any

import anyio
from mcp.server.streamable_http import MCP_SESSION_ID_HEADER, StreamableHTTPServerTransport
from mcp.shared.exceptions import MCPError
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from mcp_types import INTERNAL_ERROR, INVALID_REQUEST
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from proxy.mcp.backend import VERSION_HEADER, Asker
from proxy.mcp.guard import Json
from proxy.mcp.hosting import Failure
from proxy.mcp.offer import Offer

MAX_SESSIONS = 1000  # many clients never end theirs, so the one unused for longest makes room
NOTICE_SECONDS = 5  # for a client that has stopped reading


class _Session:
    link: JSONRPCDispatcher[Any]
    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.id = secrets.token_hex(16)
        self.transport = StreamableHTTPServerTransport(self.id)
        self.is_connected = asyncio.Event()
        self.is_greeted = False


class Sessions:
    """None ends for being idle: an agent may think for an hour between two calls."""

    def __init__(self, offer: Offer) -> None:
        self.offer = offer
        self._sessions: dict[str, _Session] = {}
        offer.source.broadcast = self._broadcast

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if headers.get(VERSION_HEADER, LATEST_HANDSHAKE_VERSION) not in HANDSHAKE_PROTOCOL_VERSIONS:
            # Without the newer revision's own error code, a client that probes for it falls back to `initialize`.
            problem = f"this gateway speaks {', '.join(HANDSHAKE_PROTOCOL_VERSIONS)}; start with initialize"
            return await _error(400, problem)(scope, receive, send)
        if (name := headers.get(MCP_SESSION_ID_HEADER)) is None:
            session = await self._open()
        elif name in self._sessions:
            session = self._sessions[name] = self._sessions.pop(name)
        else:
            return await _error(404, "Session not found")(scope, receive, send)
        try:
            await session.transport.handle_request(scope, receive, send)
        finally:
            if session.transport.is_terminated or not session.is_greeted:
                await self._end(session)

    async def close(self) -> None:
        """Returns when the calls in flight are on record."""
        tasks = [session.task for session in self._sessions.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.offer.source.close()

    async def _open(self) -> _Session:
        if len(self._sessions) >= MAX_SESSIONS:
            await self._end(next(iter(self._sessions.values())))
        session = _Session()
        self._sessions[session.id] = session
        session.task = asyncio.create_task(self._serve(session))
        await session.is_connected.wait()
        return session

    async def _end(self, session: _Session) -> None:
        self._sessions.pop(session.id, None)
        await session.transport.terminate()

    async def _serve(self, session: _Session) -> None:
        async def answer(asker: Asker, method: str, given: Mapping[str, Any] | None) -> Json:
            params = dict(given or {})
            if method == "initialize":
                greeting = await self._greeting(params.get("protocolVersion"))
                session.is_greeted = True
                return greeting
            if method == "tools/call":
                return await self.offer.call(params, asker)
            return {} if method == "ping" else await self.offer.request(method, params, asker)

        async def ignore(*_: object) -> None:
            """The dispatcher has already acted on a cancellation."""

        async with session.transport.connect() as streams:
            session.link = JSONRPCDispatcher(*streams)
            session.is_connected.set()
            await session.link.run(answer, ignore)

    async def _greeting(self, wanted: object) -> Json:
        try:
            greeting = await self.offer.greeting()
        except Failure as failure:
            raise MCPError(INTERNAL_ERROR, f"{self.offer.name}: {failure}") from None
        version = wanted if wanted in HANDSHAKE_PROTOCOL_VERSIONS else LATEST_HANDSHAKE_VERSION
        return greeting | {"protocolVersion": version}

    async def _broadcast(self, method: str, params: Json | None) -> None:
        if self.offer.is_only_tools and method not in ("notifications/tools/list_changed", "notifications/message"):
            return
        for session in [each for each in self._sessions.values() if each.is_greeted]:
            with anyio.move_on_after(NOTICE_SECONDS):
                await session.link.notify(method, params)


def _error(status: int, message: str) -> JSONResponse:
    return JSONResponse({"jsonrpc": "2.0", "id": None, "error": {"code": INVALID_REQUEST, "message": message}}, status)
