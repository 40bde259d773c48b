"""Relays a command's stdio as bytes, which are only searched for canaries."""

import asyncio
import os
import termios
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress

from firewall.canaries import OVERLAP, CanaryWatch

BUFFER_BYTES = 1 << 20
_READ_BYTES = 1 << 18
_CHUNK_OVERHEAD = 100  # what holding even one byte costs


class Streams:
    """While a client is attached, a slow client slows the command. Otherwise the newest output is kept."""

    def __init__(self, is_attached: bool, canaries: CanaryWatch) -> None:
        self._canaries = canaries
        self._tails: dict[str, bytes] = {}
        self.is_attached = is_attached
        self._loop = asyncio.get_running_loop()
        self._outputs: dict[str, int] = {}
        self._input: int | None = None
        self._writable: asyncio.Future[None] | None = None
        self._chunks: deque[tuple[str, bytes]] = deque()
        self._size = 0
        self._is_reading = self._is_over = False
        self._news = asyncio.Event()

    def connect(self, fds: dict[str, int], terminal_takes_input: bool) -> None:
        for fd in fds.values():
            os.set_blocking(fd, False)
        self._outputs = {name: fd for name, fd in fds.items() if name != "stdin"}
        self._input = os.dup(fds["terminal"]) if terminal_takes_input else fds.get("stdin")
        self._set_reading(True)

    async def output(self) -> AsyncIterator[tuple[str, bytes]]:
        """Each chunk with the name of its stream, until the jail has ended."""
        while self._chunks or not self._is_over:
            if not self._chunks:
                self._set_reading(True)
                self._news.clear()
                await self._news.wait()
                continue
            name, data = self._chunks.popleft()
            self._size -= len(data) + _CHUNK_OVERHEAD
            yield name, data

    async def write(self, data: bytes) -> bool:
        """False if the command takes no more input."""
        while data and self._input is not None and not self._writable:
            try:
                data = data[os.write(self._input, data) :]
            except BlockingIOError:
                self._writable = self._loop.create_future()
                self._loop.add_writer(self._input, self._wake_writer)
                try:
                    await self._writable
                finally:
                    self._wake_writer()
                    self._writable = None
            except OSError:
                self.close_input()
        return not data

    def resize(self, rows: int, columns: int) -> None:
        if "terminal" in self._outputs:
            termios.tcsetwinsize(self._outputs["terminal"], (rows, columns))

    def close_input(self) -> None:
        self._wake_writer()
        if self._input is not None:
            os.close(self._input)
            self._input = None

    def close_output(self, name: str) -> None:
        """The command's next write there gets SIGPIPE."""
        if (fd := self._outputs.pop(name, None)) is not None:
            self._loop.remove_reader(fd)
            os.close(fd)

    def finish(self) -> None:
        """The jail is dead, so all that it wrote is in the pipes."""
        for name in list(self._outputs):
            for _ in range(64):
                if not self._read(name):
                    break
            self.close_output(name)
        self.close_input()
        self._is_over = True
        self._news.set()

    def _wake_writer(self) -> None:
        if self._writable:
            if self._input is not None:
                self._loop.remove_writer(self._input)
            with suppress(asyncio.InvalidStateError):
                self._writable.set_result(None)

    def _set_reading(self, wanted: bool) -> None:
        if wanted != self._is_reading and self._outputs:
            self._is_reading = wanted
            for name, fd in self._outputs.items():
                if wanted:
                    self._loop.add_reader(fd, self._read, name)
                else:
                    self._loop.remove_reader(fd)

    def _read(self, name: str) -> bool:
        try:
            data = os.read(self._outputs[name], _READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:  # how a terminal says that nobody has it open
            data = b""
        if not data:
            self.close_output(name)
            return False
        for piece in (data, self._tails.get(name, b"") + data[:OVERLAP]):
            self._canaries.check(piece, "the command's output")
        self._tails[name] = (self._tails.get(name, b"") + data[-OVERLAP:])[-OVERLAP:]
        self._chunks.append((name, data))
        self._size += len(data) + _CHUNK_OVERHEAD
        self._news.set()
        if self._size > BUFFER_BYTES and self.is_attached:
            self._set_reading(False)
        while self._size > BUFFER_BYTES and not self.is_attached:
            self._size -= len(self._chunks.popleft()[1]) + _CHUNK_OVERHEAD
        return True
