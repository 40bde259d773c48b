"""Serves /mcp/SERVER and /cli/SERVER on one socket, and `gh` on another."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import anyio
import uvicorn
from mcp.server.transport_security import (
    RequestBodyLimitMiddleware,
    TransportSecurityMiddleware,
    TransportSecuritySettings,
)
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from proxy.client import Client
from proxy.mcp import remote, shell, stdio
from proxy.mcp.backend import Backend, Connect
from proxy.mcp.events import Sink
from proxy.mcp.flow import Flow, output_sink
from proxy.mcp.github.gh import GhProxy
from proxy.mcp.github.guard import GitHubGuard
from proxy.mcp.guard import Denied
from proxy.mcp.hosting import Failure, Host
from proxy.mcp.ledger import Ledger
from proxy.mcp.masks import Masks
from proxy.mcp.offer import Offer, Source
from proxy.mcp.policy import GITHUB, GatewayPolicy, Server
from proxy.mcp.scripts import Scripts
from proxy.mcp.sessions import Sessions

MAX_REQUEST_BYTES = 16 << 20
MAX_CONNECTIONS = 1024
_LOCAL = [f"{host}:*" for host in ("127.0.0.1", "localhost", "[::1]")]
# A page in the agent's browser is a stranger's, and must not call tools.
_ONLY_LOCAL = TransportSecurityMiddleware(
    TransportSecuritySettings(allowed_hosts=_LOCAL, allowed_origins=[f"http://{host}" for host in _LOCAL])
)


class Gateway:
    def __init__(
        self,
        policy: GatewayPolicy,
        client: Client,
        host: Host,
        sink: Sink,
        redact: Callable[[str], str],
        built_in: Mapping[str, Source],
    ) -> None:
        self._built_in = built_in
        self._policy, self._client, self._host, self._sink = policy, client, host, sink
        self._masks = Masks(policy.secrets)
        self._ledger = Ledger(sink, self._masks, redact, policy.canaries)
        self._github = GitHubGuard(policy.github, client) if policy.github else None
        self._gh = GhProxy(self._github) if self._github and policy.github and policy.github.gh_proxy else None
        self._servers = {server.name: Sessions(self._offer(server)) for server in policy.servers}
        self._starting: list[asyncio.Task[None]] = []

    def _offer(self, server: Server) -> Offer:
        source: Source
        ways: list[Connect]
        if server.name in self._built_in:
            source = self._built_in[server.name]
        elif server.scripts:
            source = Scripts(server, self._host, self._masks, self._policy.scripts_at_once)
        else:
            if server.remote:
                kinds = [server.remote.transport] if server.remote.transport else ["http", "sse"]
                ways = [partial(remote.connect, self._client, server.remote, kind) for kind in kinds]
            else:
                ways = [partial(stdio.connect, self._host, server.job or "", self._masks)]
            source = Backend(server, ways, self._masks, self._sink)
        guard = self._github if server.name == GITHUB else None
        return Offer(server, source, guard, self._ledger, self._host, self._policy.large_result_bytes)

    async def start(self) -> None:
        """Returns when the required servers are up. Raises Failure or Denied."""
        self._starting = [asyncio.create_task(self._start(server)) for server in self._policy.servers]
        required = [task for task, each in zip(self._starting, self._policy.servers, strict=True) if each.required]
        await asyncio.gather(self._settle_flow(self._policy.flow), *required)

    async def _start(self, server: Server) -> None:
        try:
            await self._servers[server.name].offer.greeting()
        except Failure as failure:
            if server.required:
                raise Failure(f"the MCP server {server.name}: {failure}") from None

    async def _settle_flow(self, flow: Flow) -> None:
        if not self._github:
            return
        if await self._github.is_run_public():
            flow = replace(flow, public_sinks=["the log of a repository not known to be private", *flow.public_sinks])
        for name in flow.repositories:
            if await self._github.may_be_public(name):
                flow = replace(flow, public_sinks=[*flow.public_sinks, output_sink(name)])
        flow.check()
        if flow.public_sinks and not flow.github_may_flow:
            self._github.private_denial = flow.denial("that", GITHUB)

    async def close(self) -> None:
        for task in self._starting:
            task.cancel()
        await asyncio.gather(*(sessions.close() for sessions in self._servers.values()))

    async def route(self, scope: Scope, receive: Receive, send: Send) -> None:
        kind, _, name = scope["path"].strip("/").partition("/")
        request, sessions = Request(scope, receive), self._servers.get(name)
        app: ASGIApp
        if refusal := await _ONLY_LOCAL.validate_request(request):
            app = refusal
        elif sessions and kind == "mcp":
            app = sessions
        elif sessions and kind == "cli" and request.method == "POST":
            app = await _as_a_command(sessions.offer, request)
        else:
            app = PlainTextResponse(f"the servers are at /mcp/NAME: {', '.join(self._servers)}\n", 404)
        await app(scope, receive, send)

    async def serve_gh(self, scope: Scope, receive: Receive, send: Send) -> None:
        assert self._gh
        request = Request(scope, receive)
        target = b"?".join(filter(None, (scope["raw_path"], scope["query_string"]))).decode(errors="replace")
        body, host = await request.body(), request.headers.get("host", "")
        asked = {"host": host, "target": target, "body": body.decode(errors="replace")}
        with suppress(Denied), self._ledger.call(GITHUB, f"gh {request.method}", asked) as entry:
            answer = await self._gh.answer(request.method, host, target, request.headers.items(), body)
            entry.result_bytes, entry.withheld = len(answer.body), answer.withheld
            entry.verdict = "error" if answer.status >= 400 else "answered"
            if answer.denied:
                raise answer.denied
        headers = {name: self._masks.text(value) for name, value in dict(answer.headers).items()}
        await Response(self._masks.data(answer.body), answer.status, headers)(scope, receive, send)


async def _as_a_command(offer: Offer, request: Request) -> Response:
    """Killing the command cancels its call."""
    words, status, text = await request.body(), shell.FAILED, ""

    async def cancel_when_gone() -> None:
        await request.receive()
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cancel_when_gone)
        status, text = await shell.run(offer, words)
        tasks.cancel_scope.cancel()
    return PlainTextResponse(text.removesuffix("\n") + "\n", status)


@asynccontextmanager
async def serving(
    listeners: tuple[socket.socket, socket.socket],
    policy: GatewayPolicy,
    trust: ssl.SSLContext,
    host: Host,
    sink: Sink,
    redact: Callable[[str], str],
    built_in: Mapping[str, Source],
) -> AsyncIterator[None]:
    """Raises Failure or Denied if the run must not begin. On leaving, every call is on record."""
    async with AsyncExitStack() as undo:
        client = Client(trust, policy.dns_servers, policy.proxy)
        undo.callback(client.close)
        gateway = Gateway(policy, client, host, sink, redact, built_in)
        undo.push_async_callback(gateway.close)
        await gateway.start()
        await undo.enter_async_context(_listening(listeners[0], gateway.route))
        if policy.github and policy.github.gh_proxy:
            await undo.enter_async_context(_listening(listeners[1], gateway.serve_gh))
        else:
            listeners[1].close()
        yield


@asynccontextmanager
async def _listening(listener: socket.socket, app: ASGIApp) -> AsyncIterator[None]:
    """Without uvicorn's own server, which takes over signals and wakes ten times a second."""
    state = ServerState()
    protocol = partial(HttpToolsProtocol, config=configured(app), server_state=state, app_state={})
    loop = asyncio.get_running_loop()
    create = loop.create_unix_server if listener.family == socket.AF_UNIX else loop.create_server
    server = await create(protocol, sock=listener, backlog=1024)
    try:
        yield
    finally:
        server.close()
        for task in state.tasks:
            task.cancel()
        await asyncio.gather(*state.tasks, return_exceptions=True)


def configured(app: ASGIApp) -> uvicorn.Config:
    config = uvicorn.Config(
        RequestBodyLimitMiddleware(app, MAX_REQUEST_BYTES),
        interface="asgi3",
        http=HttpToolsProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        limit_concurrency=MAX_CONNECTIONS,
        timeout_keep_alive=365 * 86400,  # closing one would race with a client that is about to use it
    )
    config.load()
    return config
