"""One server, as the gateway's client. All of the agent's sessions share it, and it is started again when it ends."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

import anyio
from mcp.shared.dispatcher import CallOptions, DispatchContext
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from mcp_types import METHOD_NOT_FOUND, PARSE_ERROR
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION
from pydantic import ValidationError

from proxy.mcp.events import ServerChanged, Sink
from proxy.mcp.guard import Json
from proxy.mcp.hosting import Failure
from proxy.mcp.masks import Masks
from proxy.mcp.policy import Server
from proxy.mcp.stdio import EXIT_SECONDS

MAX_STARTS_A_MINUTE = 60
MAX_WAITING_NOTICES = 1000
MAX_WAITING_PROGRESS = 8
VERSION_HEADER = "mcp-protocol-version"
# Not roots: by those an agent would choose which directories a server works on.
_GREETING = {
    "protocolVersion": LATEST_HANDSHAKE_VERSION,
    "capabilities": {"sampling": {}, "elicitation": {}},
    "clientInfo": {"name": "sandboxd", "version": "1"},
}
_QUESTIONS = ("sampling/createMessage", "elicitation/create")

Asker = DispatchContext[Any]  # a request of the agent's, on whose stream a server can talk back
Connect = Callable[[], AbstractAsyncContextManager[Any]]
Broadcast = Callable[[str, Json | None], Awaitable[None]]


class _Life:
    """From one start to its end."""

    link: JSONRPCDispatcher[Any]
    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.greeting: Json | None = None
        self.is_settled = asyncio.Event()  # it has greeted, or ended
        self.is_over = False
        self.calls = 0
        self.why = "it was stopped"


class _Progress:
    """Passes a call's progress on. What comes faster than the client reads is dropped."""

    def __init__(self, asker: Asker, masks: Masks) -> None:
        self._asker, self._masks, self._waiting = asker, masks, 0

    async def __call__(self, progress: float, total: float | None, message: str | None) -> None:
        if self._waiting < MAX_WAITING_PROGRESS:
            self._waiting += 1
            try:
                await self._asker.progress(progress, total, self._masks.value(message))
            finally:
                self._waiting -= 1


class Backend:
    def __init__(self, server: Server, ways: Sequence[Connect], masks: Masks, sink: Sink) -> None:
        """Of the `ways` to connect, the first that gets a greeting is kept."""
        self.broadcast: Broadcast | None = None
        self._server, self._ways, self._masks, self._sink = server, ways, masks, sink
        self._life: _Life | None = None
        self._starts: deque[float] = deque(maxlen=MAX_STARTS_A_MINUTE)
        self._askers: list[Asker] = []
        self._standing: dict[tuple[str, str], Json] = {}  # requests whose effect a restart would lose
        self._waiting_notices = 0

    async def greeting(self) -> Json:
        """Starts it if need be. Raises Failure."""
        greeting = (await self._living()).greeting
        assert greeting
        return greeting

    async def request(self, method: str, params: Json, asker: Asker | None = None, is_retry: bool = False) -> Json:
        """Raises the server's MCPError, Failure or TimeoutError. All is masked."""
        life = await self._living()
        options = _options(life)
        if asker and "progressToken" in (params.get("_meta") or {}):
            options["on_progress"] = _Progress(asker, self._masks)
        self._askers += [asker] if asker else []
        life.calls += 1
        try:
            with anyio.fail_after(self._server.timeout):  # the SDK then tells the server to stop
                result = await life.link.send_raw_request(method, params, options)
        except SessionNotFoundError:
            life.is_over, life.why = True, "it forgot the session"
            if is_retry:
                raise Failure(life.why) from None
            return await self.request(method, params, asker, is_retry=True)  # it never saw the request
        except ConnectionClosedError as error:
            if not error.__cause__ and (await asyncio.wait([life.task], timeout=EXIT_SECONDS + 1))[0]:
                raise Failure(life.why) from None
            raise Failure(self._masks.text(_first_reason(error.__cause__ or error))) from None
        except MCPError as error:
            if error.code == PARSE_ERROR:
                raise Failure(_first_reason(error)) from None
            raise MCPError(error.code, self._masks.text(error.message), self._masks.value(error.data)) from None
        finally:
            if asker:
                self._askers.remove(asker)
            life.calls -= 1
            if life.is_over and not life.calls and life is not self._life:  # each has now had its own answer
                life.task.cancel()
        self._remember(method, params)
        return self._masks.value(result)

    async def close(self) -> None:
        if self._life:
            self._life.task.cancel()
            await asyncio.wait([self._life.task], timeout=1)  # for a remote one to hear of it

    async def _living(self) -> _Life:
        if not (life := self._life) or life.is_over:
            if len(self._starts) == MAX_STARTS_A_MINUTE and time.monotonic() - self._starts[0] < 60:
                raise Failure(f"it was started {MAX_STARTS_A_MINUTE} times within a minute; try again later")
            self._starts.append(time.monotonic())
            self._life = life = _Life()
            life.task = asyncio.create_task(self._live(life))
        await life.is_settled.wait()
        if not life.greeting:
            raise Failure(f"it could not start: {life.why}")
        return life

    async def _live(self, life: _Life) -> None:
        seconds, reasons = self._server.startup_timeout, list[str]()
        try:
            with anyio.move_on_after(seconds) as starting:
                for way in self._ways:
                    try:
                        await self._converse(life, way, starting)
                    except* Exception as errors:
                        reasons.append(self._masks.text(_first_reason(errors)))
                    if life.greeting:
                        self._ways = [way]
                        break
            late = f"it did not answer within its startup-timeout of {seconds:g} s"
            life.why = reasons[-1 if life.greeting else 0] if reasons else late
            self._sink(ServerChanged(self._server.name, "stopped", life.why))
        finally:
            life.is_over = True
            life.is_settled.set()

    async def _converse(self, life: _Life, connect: Connect, starting: anyio.CancelScope) -> None:
        async def greet() -> None:
            try:
                await self._greet(life)
                starting.deadline = math.inf
            except ConnectionClosedError as error:
                if error.__cause__:  # or else the transport is about to say why
                    raise

        async with connect() as (messages, lines), anyio.create_task_group() as tasks:
            life.link = JSONRPCDispatcher(messages, lines)
            tasks.start_soon(greet)
            await life.link.run(self._answer, self._pass_on)
            life.is_over = bool(life.greeting)

    async def _greet(self, life: _Life) -> None:
        greeting = await life.link.send_raw_request("initialize", _GREETING, {"cancel_on_abandon": False})
        if greeting.get("protocolVersion") not in HANDSHAKE_PROTOCOL_VERSIONS:
            raise Failure(f"it speaks none of the protocol's versions {', '.join(HANDSHAKE_PROTOCOL_VERSIONS)}")
        life.greeting = self._masks.value(greeting)
        await life.link.notify("notifications/initialized", None, _options(life))
        for (method, _), params in list(self._standing.items()):
            with suppress(MCPError):
                await life.link.send_raw_request(method, params, _options(life))
        self._sink(ServerChanged(self._server.name, "started"))
        life.is_settled.set()

    def _remember(self, method: str, params: Json) -> None:
        if method == "resources/unsubscribe":
            self._standing.pop(("resources/subscribe", str(params.get("uri"))), None)
        elif method in ("resources/subscribe", "logging/setLevel") and len(self._standing) < MAX_WAITING_NOTICES:
            self._standing[method, str(params.get("uri"))] = params

    async def _answer(self, _: Asker, method: str, params: Mapping[str, Any] | None) -> Json:
        """A server's question does not say which call it is for, so it goes to the newest."""
        if method == "ping":
            return {}
        if method not in _QUESTIONS or not self._askers:
            raise MCPError(METHOD_NOT_FOUND, f"nobody is there to answer {method}")
        with anyio.fail_after(self._server.timeout):
            return await self._askers[-1].send_raw_request(method, self._masks.value(dict(params or {})))

    async def _pass_on(self, _: Asker, method: str, params: Mapping[str, Any] | None) -> None:
        is_relayed = method.endswith(("/message", "/list_changed", "/updated", "/complete"))
        if not is_relayed or self._waiting_notices >= MAX_WAITING_NOTICES:
            return
        masked = None if params is None else self._masks.value(dict(params))
        self._waiting_notices += 1
        try:
            if method == "notifications/message" and self._askers:
                await self._askers[-1].notify(method, masked)
            elif self.broadcast:
                await self.broadcast(method, masked)
        finally:
            self._waiting_notices -= 1


def _options(life: _Life) -> CallOptions:
    assert life.greeting
    return {"headers": {VERSION_HEADER: life.greeting["protocolVersion"]}}


def _first_reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ValidationError) or (isinstance(error, MCPError) and error.code == PARSE_ERROR):
        return "its reply is not valid MCP"  # the SDK would quote it with the middle cut out, where no mask matches
    return str(error) or type(error).__name__
