"""The SDK's HTTP transports, on the proxies' own client, which honours the run's resolvers and upstream proxy."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import Any

import anyio
import httpx2
import msgspec
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from proxy.client import Answer, BrokeOff, Client, Unreachable
from proxy.mcp.hosting import MAX_MESSAGE_BYTES, Failure
from proxy.mcp.policy import Remote

MAX_ERROR_BYTES = 1 << 16
NOTICE_SECONDS = 2
LINGER_SECONDS = 0.05
_SET_BY_THE_CLIENT = ("host", "content-length", "accept-encoding")
_NO_SESSION = re.compile(
    rb"(?is)\A(?!.*-32602).*(no valid session|(invalid|unknown|expired) session|session not found)"
)


class _Params(msgspec.Struct, rename="camel"):
    request_id: int | str | None = None


class _Head(msgspec.Struct):
    id: int | str | None = None
    method: str | None = None
    params: _Params = msgspec.field(default_factory=_Params)


def _read_head(body: bytes) -> _Head:
    try:
        return msgspec.json.decode(body, type=_Head)
    except msgspec.ValidationError:  # the agent chose those parameters, so it is a request
        return _Head(0, "request")


class _Body(httpx2.AsyncByteStream):
    def __init__(self, answer: Answer, is_stream: bool, release: ExitStack) -> None:
        self._answer, self._is_stream, self._release = answer, is_stream, release.close

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        try:
            while chunk := await self._answer.read():
                if not self._is_stream and (size := size + len(chunk)) > MAX_MESSAGE_BYTES:
                    raise BrokeOff(f"its reply is over {MAX_MESSAGE_BYTES >> 20} MiB")
                yield chunk
        except BrokeOff as error:
            raise httpx2.ReadError(str(error)) from None

    async def aclose(self) -> None:
        if self._answer.is_whole:
            return self._release()
        # The SDK stops reading at the result, just before the stream's end would free the connection for reuse.
        asyncio.get_running_loop().call_later(LINGER_SECONDS, self._release)
        return None


class _Transport(httpx2.AsyncBaseTransport):
    def __init__(self, client: Client) -> None:
        self._client = client
        self._posts: dict[int | str | None, Answer] = {}  # of the requests in flight, by their ids
        self.trouble: str | None = None  # the SDK's errors do not say

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        body = await request.aread()
        message = _read_head(body or b"{}")
        is_awaited = request.method == "GET" or (message.id is not None and bool(message.method))
        try:
            # The SDK sends all else one at a time, so one that hung would hold up every later call.
            with anyio.fail_after(None if is_awaited else NOTICE_SECONDS):
                return await self._exchange(request, body, message.id if is_awaited else None)
        except (Unreachable, BrokeOff, TimeoutError) as error:
            problem = str(error) or "it did not answer"
            self.trouble = problem if request.method != "DELETE" else self.trouble
            raise httpx2.ConnectError(problem) from None
        finally:
            # A server need never answer what was cancelled, and the SDK would hold that connection for good.
            if message.method == "notifications/cancelled" and (post := self._posts.get(message.params.request_id)):
                post.abandon()

    async def _exchange(self, request: httpx2.Request, body: bytes, number: int | str | None) -> httpx2.Response:
        headers = [(name, value) for name, value in request.headers.multi_items() if name not in _SET_BY_THE_CLIENT]
        url = f"{request.url.scheme}://{request.url.netloc.decode()}{request.url.raw_path.decode()}"
        self._posts[number] = answer = await self._client.send(request.method, url, headers, body or None)
        with ExitStack() as undo:
            undo.callback(self._posts.pop, number, None)
            undo.callback(answer.release)
            await answer.opening()
            kept = httpx2.Headers([pair for pair in answer.headers if pair[0].lower() != b"content-encoding"])
            status, kind = answer.status, kept.get("content-type", "").lower()
            if status == 400 and "mcp-session-id" in request.headers:
                # The protocol asks for 404 when a session is gone, but many servers copy an example that says 400.
                said = await answer.read_up_to(MAX_ERROR_BYTES)
                return httpx2.Response(
                    404 if _NO_SESSION.search(said) else 400, headers={"content-type": kind}, content=said
                )
            if status in (401, 403, 429) or (status >= 500 and "json" not in kind):
                raise BrokeOff(f"it answered HTTP {status}")
            if status >= 400 and request.method == "POST":
                self.trouble = f"it answered HTTP {status}"
            stream = _Body(answer, kind.startswith("text/event-stream"), undo.pop_all())
            return httpx2.Response(status, headers=kept, stream=stream)


@asynccontextmanager
async def connect(client: Client, remote: Remote, kind: str) -> AsyncIterator[Any]:
    """The SDK follows no redirect to another origin, so the headers go to this one alone."""
    transport = _Transport(client)
    headers = {"User-Agent": "sandboxd"} | remote.headers
    http = httpx2.AsyncClient(transport=transport, headers=headers, timeout=None, trust_env=False)
    if kind == "sse":
        link: Any = sse_client(
            remote.url, httpx_client_factory=lambda *_, **__: http, max_sse_event_size=MAX_MESSAGE_BYTES
        )
    else:
        link = streamable_http_client(
            remote.url, http_client=http, max_sse_event_size=MAX_MESSAGE_BYTES, keep_open_on_network_error=True
        )
    try:
        async with link as streams:
            yield streams
    except Exception:
        if not transport.trouble:
            raise
    raise Failure(transport.trouble or "it closed the connection")
