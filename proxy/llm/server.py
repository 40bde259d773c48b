"""Serves /PROVIDER/v1/ENDPOINT: checks the request, adds the key, and streams the reply back."""

import asyncio
import itertools
import socket
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus

import aiohttp
import msgspec
from aiohttp import web
from yarl import URL

from proxy.llm import headers
from proxy.llm.events import ModelCallEnded, ModelCallRefused, ModelCallStarted, Sink
from proxy.llm.policy import ProxyPolicy, Upstream
from proxy.llm.providers import ANTHROPIC, PROVIDERS, Provider
from proxy.llm.upstream import open_session
from proxy.llm.usage import Meter
from proxy.masking import Secret, StreamMask

MAX_BODY_BYTES = 64 << 20
MAX_HELD_BYTES = 512 << 20  # of all the requests in progress
MAX_CALLS = 256
MAX_ERROR_BYTES = 1 << 20
RECORDED_TEXT_LENGTH = 200


class _Body(msgspec.Struct):
    model: str | None = None


_decode_body = msgspec.json.Decoder(_Body).decode


class _Refused(Exception):
    def __init__(self, status: HTTPStatus, kind: str, reason: str) -> None:
        self.status, self.kind, self.reason = status, kind, reason


class _Route:
    def __init__(self, upstream: Upstream) -> None:
        self.provider = provider = PROVIDERS[upstream.provider]
        self.secret = Secret(upstream.key)
        name, template = provider.key_variables[upstream.key_variable]
        self.credential = (name, template.format(upstream.key))
        # A base URL means what it does to the provider's SDK, and a bare origin gets the usual /v1.
        base = URL(upstream.base_url)
        self.root = str(base).rstrip("/")
        if base.path == "/" or not (provider.base_path or self.root.endswith("/v1")):
            self.root += "/v1"


@dataclass
class _Call:
    status: int | None = None
    meter: Meter | None = None
    reply: web.StreamResponse | None = None


class LlmProxy:
    def __init__(self, policy: ProxyPolicy, session: aiohttp.ClientSession, sink: Sink) -> None:
        self._routes = {upstream.provider: _Route(upstream) for upstream in policy.upstreams}
        self._session = session
        self._sink = sink
        self._numbers = itertools.count(1)
        self._held_bytes = 0
        self._calls: set[asyncio.Task[object]] = set()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        name, _, path = request.rel_url.raw_path.removeprefix("/").partition("/")
        route = self._routes.get(name)
        endpoint = f"{request.method} /{path}"[:RECORDED_TEXT_LENGTH]
        task, chunks = asyncio.current_task(), list[bytes]()
        assert task
        self._calls.add(task)
        try:
            route = self._admit(request, route, path)
            await self._read_body(request, chunks)
            return await self._call(request, route, path.removeprefix("v1"), endpoint, b"".join(chunks))
        except _Refused as refusal:
            self._sink(ModelCallRefused(name if route else None, endpoint, refusal.reason))
            return _error(route.provider if route else ANTHROPIC, refusal.status, refusal.kind, refusal.reason)
        finally:
            self._calls.discard(task)
            self._held_bytes -= sum(map(len, chunks))

    async def cancel_calls(self) -> None:
        for task in self._calls:
            task.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)

    def _admit(self, request: web.BaseRequest, route: _Route | None, path: str) -> _Route:
        if not route:
            raise _Refused(HTTPStatus.NOT_FOUND, "not_found_error", "this run has no such provider; see --llm")
        if request.headers.get("Upgrade", "").lower() == "websocket":
            # On a 426, clients fall back to HTTP at once.
            raise _Refused(HTTPStatus.UPGRADE_REQUIRED, "invalid_request_error", "use HTTP, not WebSocket")
        if not path.startswith("v1/") or not route.provider.endpoints.fullmatch(f"{request.method} {path[2:]}"):
            raise _Refused(HTTPStatus.FORBIDDEN, "permission_error", "only inference endpoints are allowed")
        if len(self._calls) > MAX_CALLS:
            raise _Refused(HTTPStatus.TOO_MANY_REQUESTS, "rate_limit_error", f"{MAX_CALLS} calls are open")
        return route

    async def _read_body(self, request: web.BaseRequest, chunks: list[bytes]) -> None:
        too_large = _Refused(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "request_too_large", f"the body is over {MAX_BODY_BYTES >> 20} MiB"
        )
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise too_large
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        size = 0
        try:
            while chunk := await request.content.readany():
                chunks.append(chunk)
                size += len(chunk)
                self._held_bytes += len(chunk)
                if size > MAX_BODY_BYTES:
                    raise too_large
                if self._held_bytes > MAX_HELD_BYTES:
                    reason = f"the open calls together are over {MAX_HELD_BYTES >> 20} MiB"
                    raise _Refused(HTTPStatus.TOO_MANY_REQUESTS, "rate_limit_error", reason)
        except (web.RequestPayloadError, ConnectionError):
            raise _Refused(HTTPStatus.BAD_REQUEST, "invalid_request_error", "the body is unreadable") from None

    async def _call(
        self, request: web.BaseRequest, route: _Route, path: str, endpoint: str, body: bytes
    ) -> web.StreamResponse:
        provider, model = route.provider, _model_of(body) if request.method == "POST" else None
        number, began, call = next(self._numbers), time.monotonic(), _Call()
        self._sink(ModelCallStarted(number, provider.name, endpoint, model, len(body)))
        query = headers.query_to_provider(request.rel_url.raw_query_string)
        problem: str | None = "the run ended first"
        try:
            async with self._session.request(
                request.method,
                URL(route.root + path + (query and f"?{query}"), encoded=True),
                headers=[*headers.to_provider(request.headers.items()), route.credential],
                data=body if request.method == "POST" else None,
                allow_redirects=False,  # the key would follow
            ) as answer:
                reply = await _relay(request, route, answer, call)
            problem = None
            return reply
        except (aiohttp.ClientError, OSError, ValueError) as error:
            problem = route.secret.mask(_describe(error).encode(errors="replace")).decode()
            if call.reply is None:
                return _error(provider, HTTPStatus.BAD_GATEWAY, "api_error", problem)
            if request.transport:
                request.transport.close()  # with no last chunk, so the client knows that the reply is cut short
            return call.reply
        finally:
            usage = call.meter.finish() if call.meter else None
            seconds = round(time.monotonic() - began, 4)
            self._sink(ModelCallEnded(number, provider.name, endpoint, model, call.status, seconds, usage, problem))


async def _relay(
    request: web.BaseRequest, route: _Route, answer: aiohttp.ClientResponse, call: _Call
) -> web.StreamResponse:
    call.status = answer.status
    reply_headers = headers.to_client(answer.raw_headers, route.secret)
    if answer.status >= HTTPStatus.MULTIPLE_CHOICES:
        body = b""
        while len(body) < MAX_ERROR_BYTES and (chunk := await answer.content.readany()):
            body += chunk
        if not answer.content.at_eof():
            body = body[: len(body) - route.secret.unfinished(body)]
        return web.Response(status=answer.status, headers=reply_headers, body=route.secret.mask_with_excerpts(body))

    call.meter = meter = Meter(route.provider.usage, streamed=answer.content_type == "text/event-stream")
    call.reply = reply = web.StreamResponse(status=answer.status, headers=reply_headers)
    mask = StreamMask(route.secret)
    # The provider bills a reply whether or not the client stays for it, so it is read to its end.
    with suppress(ConnectionError):
        await reply.prepare(request)
    while chunk := await answer.content.readany():
        meter.feed(chunk)
        await _send(reply, mask.feed(chunk))
    await _send(reply, mask.finish())
    return reply


async def _send(reply: web.StreamResponse, data: bytes) -> None:
    if data and reply.prepared:
        with suppress(ConnectionError):
            await reply.write(data)


def _model_of(body: bytes) -> str | None:
    try:
        model = _decode_body(body).model
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None  # the provider says what is wrong with it
    return model and model[:RECORDED_TEXT_LENGTH]


def _describe(error: Exception) -> str:
    """aiohttp's own messages may quote what the provider sent, cut at any point."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", "it is not valid")
        return f"cannot trust the certificate of {error.host}: {reason}"
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"cannot reach {error.host}:{error.port}: {error.os_error}"
    if type(error) is ValueError:
        return str(error)
    return f"the exchange with the provider broke off ({type(error).__name__})"


def _error(provider: Provider, status: HTTPStatus, kind: str, message: str) -> web.Response:
    body = msgspec.json.encode(provider.error_body(kind, f"sandboxd: {message}"))
    return web.Response(status=status, body=body, content_type="application/json")


@asynccontextmanager
async def serving(
    listener: socket.socket, policy: ProxyPolicy, trust: ssl.SSLContext, sink: Sink
) -> AsyncIterator[None]:
    """On leaving, every call still open is on record with the usage seen so far."""
    async with open_session(trust, policy.dns_servers) as session:
        proxy = LlmProxy(policy, session, sink)
        protocol = web.Server(proxy.handle, access_log=None)
        server = await asyncio.get_running_loop().create_server(protocol, sock=listener, backlog=1024)
        try:
            yield
        finally:
            server.close()
            await proxy.cancel_calls()
