"""The SDK's HTTP transports, on the proxies' own client, which honours the run's resolvers and upstream proxy."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from proxy.client import Answer, BrokeOff, Client, Unreachable
from proxy.mcp.hosting import MAX_MESSAGE_BYTES, Failure
from proxy.mcp.policy import Remote

MAX_ERROR_BYTES = 1 << 16
LINGER_SECONDS = 0.05
_SET_BY_THE_CLIENT = ("host", "content-length", "accept-encoding")


class _Body(httpx2.AsyncByteStream):
    def __init__(self, answer: Answer, is_stream: bool) -> None:
        self._answer, self._is_stream = answer, is_stream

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
            return self._answer.release()
        # The SDK stops reading at the result, just before the stream's end would free the connection for reuse.
        asyncio.get_running_loop().call_later(LINGER_SECONDS, self._answer.release)
        return None


class _Transport(httpx2.AsyncBaseTransport):
    def __init__(self, client: Client) -> None:
        self._client = client
        self.trouble: str | None = None  # the SDK's errors do not say

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        headers = [(name, value) for name, value in request.headers.multi_items() if name not in _SET_BY_THE_CLIENT]
        url = f"{request.url.scheme}://{request.url.netloc.decode()}{request.url.raw_path.decode()}"
        answer = None
        try:
            answer = await self._client.send(request.method, url, headers, await request.aread() or None)
            await answer.opening()
            if answer.status == 400 and "mcp-session-id" in request.headers:
                # The protocol asks for 404 when a session is gone, but many servers copy an example that says 400.
                said = await answer.read_up_to(MAX_ERROR_BYTES)
                answer.release()
                status = 404 if b"session" in said.lower() else 400
                return httpx2.Response(status, headers={"content-type": "application/json"}, content=said)
        except BaseException as error:
            if answer:
                answer.release()
            if not isinstance(error, Unreachable | BrokeOff):
                raise
            self.trouble = str(error)
            raise httpx2.ConnectError(self.trouble) from None
        kept = httpx2.Headers([pair for pair in answer.headers if pair[0].lower() != b"content-encoding"])
        kind = kept.get("content-type", "").lower()
        if answer.status >= 400 and not (request.method == "GET" and answer.status == 405):
            self.trouble = f"it answered HTTP {answer.status}"
            if answer.status in (401, 403, 429) or (answer.status >= 500 and "json" not in kind):
                answer.release()
                raise httpx2.ConnectError(self.trouble)
        is_stream = kind.startswith("text/event-stream")
        return httpx2.Response(answer.status, headers=kept, stream=_Body(answer, is_stream))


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
