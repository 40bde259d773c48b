"""Serves /PROVIDER/ENDPOINT, and turns each request that the policy admits into a call."""

import asyncio
import itertools
import socket
import ssl
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from http import HTTPStatus
from urllib.parse import urlsplit

from aiohttp import web

from firewall.canaries import CanaryWatch, head_of
from firewall.inspection.urls import DEFAULT_PORTS
from firewall.names import Destination
from proxy.client import Client
from proxy.llm import sidecar
from proxy.llm.budget import Budget, SharedBudget
from proxy.llm.call import Accounts, Call, Route
from proxy.llm.catalogue import Catalogue
from proxy.llm.credentials import Credential
from proxy.llm.errors import error_reply, error_shape
from proxy.llm.events import ModelCallRefused, Sink
from proxy.llm.models import Models, NeedsList
from proxy.llm.policy import MODEL_PLACEHOLDER, ProxyPolicy
from proxy.llm.prices import PriceBook
from proxy.llm.providers import PROVIDERS
from proxy.llm.question import Question
from proxy.llm.rates import RateLimits
from proxy.llm.refusal import Refused, malformed
from proxy.llm.salting import Salt
from proxy.llm.steering import Warnings
from proxy.llm.transcripts import Transcripts

MAX_BODY_BYTES = 64 << 20
MAX_HELD_BYTES = 256 << 20  # of all the requests in progress
MAX_CALLS = 256
MAX_CONNECTIONS = 320
MAX_HEADERS = 64
LAST_CALLS_SECONDS = 5  # at a run's end, for calls in flight to report their usage
RECORDED_ENDPOINT_LENGTH = 200


class LlmProxy(web.Server):
    def __init__(self, policy: ProxyPolicy, routes: dict[str, Route], accounts: Accounts) -> None:
        super().__init__(self._handle, access_log=None, max_headers=MAX_HEADERS)
        self._policy, self._routes, self._accounts = policy, routes, accounts
        self._models = Models(policy.models, list(PROVIDERS))
        self._rates = RateLimits(policy.budgets)
        self._salt = None if policy.salt is None else Salt(policy.salt)
        self._numbers = itertools.count(1)
        self._catalogues = {name: Catalogue(accounts, route, self._numbers) for name, route in routes.items()}
        self._open_connections = self._held_bytes = 0
        self._calls: dict[object, Call] = {}  # by connection
        self._canaries = CanaryWatch(policy.canaries, accounts.sink, plain_only=True)
        self._quiet = asyncio.Event()
        self._warnings, self._began = Warnings("AWF " * policy.is_sidecar), time.monotonic()

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._open_connections += 1
        if self._open_connections > MAX_CONNECTIONS:
            transport.abort()

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._open_connections -= 1
        if call := self._calls.get(handler):
            call.abandon()

    async def finish_calls(self) -> None:
        while self._calls:
            for call in self._calls.values():
                call.abandon(LAST_CALLS_SECONDS)
            self._quiet.clear()
            await self._quiet.wait()
        for catalogue in self._catalogues.values():
            await catalogue.finish()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        name, _, path = request.rel_url.raw_path.removeprefix("/").partition("/")
        if ports_provider := self._provider_at_port(request):
            name, path = ports_provider, request.rel_url.raw_path.removeprefix("/")
            if request.method in ("GET", "HEAD") and path in ("health", "reflect"):
                return await self._describe(name, path)
            if behind := sidecar.upstream_behind(name, self._policy):
                name = behind
                path = sidecar.full_path(self._routes[name].provider, request.method, f"/{path}")[1:]
        route, chunks = self._routes.get(name), list[bytes]()
        endpoint = f"{request.method} /{path}"[:RECORDED_ENDPOINT_LENGTH].encode(errors="replace").decode()
        self._look_for_canaries(head_of(request.raw_path.encode(errors="replace"), request.raw_headers))
        try:
            if not route and ports_provider:
                raise sidecar.absent(name)
            if not route:
                raise Refused(HTTPStatus.NOT_FOUND, "this run has no such provider", "--llm PROVIDER")
            return await self._serve(request, route, f"/{path}", endpoint, chunks)
        except Refused as refusal:
            provider = name if route else None
            self._accounts.sink(
                ModelCallRefused(provider, endpoint, refusal.status.value, refusal.reason, refusal.fix, refusal.budget)
            )
            if ports_provider:
                sidecar.reword(refusal, self._policy, self._accounts.budget)
            return error_reply(error_shape(route.provider.errors, f"/{path}") if route else "anthropic", refusal)
        finally:
            self._held_bytes -= sum(map(len, chunks))
            if self._calls.pop(request.protocol, None) and not self._calls:
                self._quiet.set()

    def _provider_at_port(self, request: web.BaseRequest) -> str | None:
        own = self._policy.is_sidecar and request.get_extra_info("sockname")
        return sidecar.PROVIDER_AT.get(own[1]) if own else None

    async def _describe(self, name: str, path: str) -> web.Response:
        if path == "health":
            status, health = sidecar.health(name, self._policy)
            return web.json_response(health, status=status)
        lists = await asyncio.gather(*(catalogue.names() for catalogue in self._catalogues.values()))
        models = {each: self._models.allowed(each, names) for each, names in zip(self._routes, lists, strict=True)}
        return web.json_response(sidecar.reflect(self._policy, self._accounts.budget, models))

    async def _serve(
        self, request: web.BaseRequest, route: Route, path: str, endpoint: str, chunks: list[bytes]
    ) -> web.StreamResponse:
        if request.headers.get("Upgrade", "").lower() == "websocket":
            # On a 426, clients fall back to HTTP at once.
            raise Refused(HTTPStatus.UPGRADE_REQUIRED, "use HTTP, not WebSocket")
        for known in route.provider.endpoints:
            if found := known.pattern.fullmatch(f"{request.method} {path}"):
                break
        else:
            raise Refused(HTTPStatus.FORBIDDEN, "only inference endpoints are allowed")
        if len(self._calls) >= MAX_CALLS:
            raise Refused(HTTPStatus.TOO_MANY_REQUESTS, f"{MAX_CALLS} calls are open", retry_after=1)
        if self._accounts.transcripts:
            self._accounts.transcripts.check_room()
        call = self._calls[request.protocol] = Call(self._accounts, route, next(self._numbers), request, endpoint)
        question = None
        if known.dialect:
            await self._read_body(request, chunks)
            chunks[:] = [b"".join(chunks)]
            self._look_for_canaries(chunks[0])
            ask = partial(
                Question,
                route.upstream.name,
                found,
                chunks[0],
                known.dialect,
                self._models,
                self._policy.provider_tools,
                self._salt,
            )
            question = await self._with_models(route, ask)
        self._rates.admit(asyncio.get_running_loop().time(), sum(map(len, chunks)))
        if question and known.kind == "turn" and (seconds := self._policy.warns_within):
            used = (time.monotonic() - self._began) / seconds, self._accounts.budget.fraction_spent
            if warning := self._warnings.due(*used):
                question.instruct(warning)
        return await call.make(path, question, known.kind)

    async def _with_models(self, route: Route, ask: Callable[[], Question]) -> Question:
        """Only a call that names an alias with patterns waits for the provider's list."""
        listed, name = self._models.listed, route.upstream.name
        listed[name] = self._catalogues[name].known
        with suppress(NeedsList):
            return ask()
        listed[name] = await self._catalogues[name].names()
        return ask()

    def _look_for_canaries(self, data: bytes) -> None:
        self._canaries.check(data, "a request to a model", at_home=(MODEL_PLACEHOLDER,))

    async def _read_body(self, request: web.BaseRequest, chunks: list[bytes]) -> None:
        size = request.content_length or 0
        if size <= MAX_BODY_BYTES and request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        received = 0
        try:
            while max(size, received) <= MAX_BODY_BYTES and (chunk := await request.content.readany()):
                chunks.append(chunk)
                received += len(chunk)
                self._held_bytes += len(chunk)
                if self._held_bytes > MAX_HELD_BYTES:
                    reason = f"the open calls together are over {MAX_HELD_BYTES >> 20} MiB"
                    raise Refused(HTTPStatus.TOO_MANY_REQUESTS, reason, retry_after=1)
        except (web.RequestPayloadError, ConnectionError):
            raise malformed("the body cannot be read") from None
        if max(size, received) > MAX_BODY_BYTES:
            raise Refused(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the body is over {MAX_BODY_BYTES >> 20} MiB")


@asynccontextmanager
async def serving(
    listener: socket.socket,
    policy: ProxyPolicy,
    trust: ssl.SSLContext,
    sink: Sink,
    daily: SharedBudget | None = None,
    transcripts: int | None = None,
    sidecars: Sequence[socket.socket] = (),
) -> AsyncIterator[None]:
    """Raises Unreachable if a credential cannot be had. On leaving, every call is settled and on record."""
    async with AsyncExitStack() as undo:
        routes = {}
        for upstream in policy.upstreams:
            client = Client(trust, upstream.dns_servers, upstream.proxy)
            undo.callback(client.close)
            credential = Credential(upstream, client.fetch)
            await credential.refresh()
            url = urlsplit(upstream.base_url)
            port = url.port or DEFAULT_PORTS["https" if url.scheme == "https" else "http"]
            routes[upstream.name] = Route(
                upstream,
                PROVIDERS[upstream.provider],
                client,
                credential,
                str(Destination(url.hostname or "", port)),
                policy.salt is not None,
                policy.hides_key_usage,
            )
        kept = None if transcripts is None else Transcripts(transcripts)
        proxy = LlmProxy(policy, routes, Accounts(Budget(policy.budgets, daily), PriceBook(policy.prices), sink, kept))
        undo.push_async_callback(proxy.finish_calls)
        for each in (listener, *sidecars):
            undo.callback((await asyncio.get_running_loop().create_server(proxy, sock=each, backlog=1024)).close)
        yield
