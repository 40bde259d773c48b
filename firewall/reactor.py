"""Coroutines over edge-triggered epoll.

asyncio can only wait for a socket by adding it to the poll set and taking it out again. A spliced
tunnel is little but such waits, so here a socket is registered once.
"""

import errno
import os
import select
import socket
import time
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures.thread import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
Task = Coroutine[Any, Any, None]

MAX_THREADS = 8

_ENDED = select.EPOLLERR | select.EPOLLHUP
_READABLE = select.EPOLLIN | _ENDED
_PEER_IS_DONE = select.EPOLLRDHUP | _ENDED
_WRITABLE = select.EPOLLOUT | _ENDED
_WATCHED = select.EPOLLIN | select.EPOLLOUT | select.EPOLLRDHUP | select.EPOLLET


@types.coroutine
def _suspend() -> Generator[None, None, None]:
    yield


class Reactor:
    """An exception that escapes a task ends `run`: a firewall that is confused lets nothing through."""

    current: Task

    def __init__(self) -> None:
        self.ready: deque[Task] = deque()
        self.streams: dict[int, Stream] = {}
        self.epoll = select.epoll()
        self.now = time.monotonic()
        self._threads = ThreadPoolExecutor(MAX_THREADS)
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.epoll.register(self._wakeup, select.EPOLLIN | select.EPOLLET)

    def spawn(self, task: Task) -> None:
        self.ready.append(task)

    async def pause(self) -> None:
        """Let other tasks have a turn."""
        self.ready.append(self.current)
        await _suspend()

    def in_thread(self, work: Callable[[], T]) -> Callable[[], Coroutine[Any, Any, T]]:
        """Start blocking work. Any number of tasks may await the function that this returns."""
        future = self._threads.submit(work)

        async def result() -> T:
            if not future.done():
                task = self.current
                future.add_done_callback(lambda _: self._resume_from_thread(task))
                await _suspend()
            return future.result()

        return result

    def _resume_from_thread(self, task: Task) -> None:
        self.ready.append(task)
        os.eventfd_write(self._wakeup, 1)

    def run(self, until_readable: int) -> None:
        self.epoll.register(until_readable, select.EPOLLIN)
        ready, streams = self.ready, self.streams
        next_sweep = self.now
        while True:
            self._run_ready()
            events = self.epoll.poll(0 if ready else 1, 256)
            self.now = time.monotonic()
            for fd, happened in events:
                if stream := streams.get(fd):
                    if happened & _READABLE:
                        stream.is_drained = False
                        stream.has_ended = happened & _PEER_IS_DONE
                        if stream.reader:
                            ready.append(stream.reader)
                            stream.reader = None
                    if happened & _WRITABLE and stream.writer:
                        ready.append(stream.writer)
                        stream.writer = None
                elif fd == until_readable:
                    return
            if self.now >= next_sweep:
                next_sweep = self.now + 1
                for stream in [s for s in streams.values() if s.deadline and s.deadline < self.now]:
                    stream.close(errno.ETIMEDOUT)

    def close(self) -> None:
        """Close every stream, and let each task see that and finish."""
        while self.ready or self.streams:
            for stream in list(self.streams.values()):
                stream.close()
            self._run_ready()

    def _run_ready(self) -> None:
        for _ in range(len(self.ready)):
            self.current = task = self.ready.popleft()
            try:  # noqa: SIM105  suppress() costs as much as the step itself
                task.send(None)
            except StopIteration:
                pass


class Stream:
    """A non-blocking socket. One task at a time may wait to read it, and one to write it."""

    def __init__(self, reactor: Reactor, sock: socket.SocketType) -> None:
        self._reactor = reactor
        self._watched = False
        self._closed_by = 0
        self.socket = sock
        self.fd = sock.fileno()
        self.reader: Task | None = None
        self.writer: Task | None = None
        self.deadline = 0.0
        self.is_drained = False  # known to have nothing to read, which saves a call that would only fail
        self.has_ended = 0  # the events by which epoll has said so
        self.is_finished = False  # its end has been read
        reactor.streams[self.fd] = self

    def expire_in(self, seconds: float | None) -> None:
        self.deadline = self._reactor.now + seconds if seconds else 0.0

    @types.coroutine
    def readable(self) -> Generator[None, None, None]:
        """Wait for news. Call it only when a read has just found nothing, or the edge is already past."""
        self._watch()
        self.reader = self._reactor.current
        yield
        if self._closed_by:
            self._raise_closed()

    @types.coroutine
    def writable(self) -> Generator[None, None, None]:
        self._watch()
        self.writer = self._reactor.current
        yield
        if self._closed_by:
            self._raise_closed()

    def wake_reader(self) -> None:
        if self.reader:
            self._reactor.spawn(self.reader)
            self.reader = None

    async def pause(self) -> None:
        await self._reactor.pause()

    async def receive(self, limit: int = 65536) -> bytes:
        while True:
            if self.is_drained:
                await self.readable()
            try:
                data = self.socket.recv(limit)
            except BlockingIOError:
                self.is_drained = True
                continue
            self.is_drained = 0 < len(data) < limit and not self.has_ended
            return data

    async def send(self, data: bytes) -> None:
        while data:
            try:
                data = data[self.socket.send(data) :]
                continue
            except BlockingIOError:
                pass
            await self.writable()

    def detach(self) -> int:
        """Gives its descriptor up to another owner."""
        if self._watched:
            self._reactor.epoll.unregister(self.fd)
        fd = self.socket.detach()
        self.close()
        return fd

    def close(self, reason: int = errno.ECANCELED) -> None:
        """Tasks that wait on this stream wake with an OSError of that number."""
        if self._closed_by:
            return
        self._closed_by = reason
        del self._reactor.streams[self.fd]
        self.socket.close()
        self.fd = -1
        self.wake_reader()
        if self.writer:
            self._reactor.spawn(self.writer)

    def _watch(self) -> None:
        if self._closed_by:
            self._raise_closed()
        if not self._watched:
            self._watched = True
            self._reactor.epoll.register(self.fd, _WATCHED)

    def _raise_closed(self) -> None:
        raise OSError(self._closed_by, os.strerror(self._closed_by))


class Background:
    """A task that others can wait for. An OSError ends it quietly."""

    __slots__ = ("_done", "_reactor", "_waiters")

    def __init__(self, reactor: Reactor, work: Task) -> None:
        self._reactor = reactor
        self._done = False
        self._waiters: list[Task] = []
        reactor.spawn(self._run(work))

    async def _run(self, work: Task) -> None:
        try:  # noqa: SIM105
            await work
        except OSError:
            pass
        self._done = True
        self._reactor.ready.extend(self._waiters)

    async def finished(self) -> None:
        if not self._done:
            self._waiters.append(self._reactor.current)
            await _suspend()
