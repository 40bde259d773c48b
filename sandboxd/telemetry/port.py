"""The metrics port. Root serves it to anyone, so it reads one request line, and takes connections at a fixed pace.

That pace bounds the daemon's time, and with the deadline its descriptors: 100. aiohttp's server bounds neither.
"""

import asyncio
import re
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple

from sandboxd.errors import explain
from sandboxd.telemetry.complaints import Complaints

PAUSE_SECONDS = 0.02
DEADLINE_SECONDS = 2
MAX_HEAD_BYTES = 8192
_REQUEST_LINE = re.compile(r"([A-Z]+) (/[^ ?]*)(?:\?[^ ]*)? HTTP/1\.[01]\r\n")


class Page(NamedTuple):
    body: bytes
    status: int = 200
    media_type: str = "text/plain; charset=utf-8"


class Port:
    def __init__(
        self, listener: socket.socket, pages: Mapping[str, Callable[[], Page]], complaints: Complaints
    ) -> None:
        self._listener, self._pages, self._complaints = listener, pages, complaints
        self._loop = asyncio.get_running_loop()
        self._exchanges: set[asyncio.Task[None]] = set()
        self._pause = self._loop.call_soon(self._listen)
        listener.setblocking(False)

    async def close(self) -> None:
        """Connections that wait stay queued for whoever else holds the socket. Those taken are answered."""
        self._pause.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        await asyncio.gather(*self._exchanges)

    def _listen(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._pause = self._loop.call_later(PAUSE_SECONDS, self._listen)
        with suppress(OSError):
            self._exchanges.add(task := asyncio.create_task(self._exchange(self._listener.accept()[0])))
            task.add_done_callback(self._exchanges.discard)

    async def _exchange(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):  # which a timeout is too
            connection.setblocking(False)
            async with asyncio.timeout(DEADLINE_SECONDS):
                head = b""
                while b"\r\n\r\n" not in head and len(head) < MAX_HEAD_BYTES:
                    if not (data := await self._loop.sock_recv(connection, MAX_HEAD_BYTES - len(head))):
                        return
                    head += data
                    if b"\r\n\r\n" not in head:  # or a byte at a time would be 8,192 turns of the loop
                        await asyncio.sleep(PAUSE_SECONDS)
                page = self._choose(head.decode("latin-1"))
                await self._loop.sock_sendall(connection, _headers(page) + page.body * (head[:5] != b"HEAD "))

    def _choose(self, head: str) -> Page:
        if "\r\n\r\n" not in head or not (request := _REQUEST_LINE.match(head)):
            return Page(b"expected plain HTTP/1, and at most %d bytes of it\n" % MAX_HEAD_BYTES, 400)
        if request[1] not in ("GET", "HEAD"):
            return Page(b"use GET\n", 405)
        if request[2] not in self._pages:
            return Page(f"the paths are {', '.join(self._pages)}\n".encode(), 404)
        try:
            return self._pages[request[2]]()
        except Exception as error:
            self._complaints.add("metrics", f"cannot serve {request[2]}: {explain(error)}")
            return Page(b"see the daemon's log\n", 500)


def _headers(page: Page) -> bytes:
    return (
        f"HTTP/1.1 {page.status} {HTTPStatus(page.status).phrase}\r\nContent-Type: {page.media_type}\r\n"
        f"Content-Length: {len(page.body)}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n"
    ).encode()
