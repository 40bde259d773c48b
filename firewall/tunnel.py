"""Moving bytes both ways with splice, so that they never enter this process."""

import contextlib
import errno
import fcntl
import os
import select
import socket
import struct

from firewall.events import RESET
from firewall.gate import Upstream
from firewall.reactor import Background, Reactor, Stream

PIPE_BYTES = 1 << 20  # for its slots, since a small packet takes a whole one
SPLICE_BYTES = 1 << 18  # more at once has left the CPU's cache before the other end reads it
MAX_IDLE_PIPES = 16
TURN_SPLICES = 16  # then other connections get a turn

_FLAGS = os.SPLICE_F_MOVE | os.SPLICE_F_NONBLOCK


class Tunnels:
    """A direction borrows a pipe only while it has bytes in flight, so idle tunnels hold none."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._idle_pipes: list[tuple[int, int]] = []

    async def join(self, client: Stream, upstream: Upstream, early: bytes = b"") -> None:
        """Relay until both sides have finished sending, or one fails. `early` was read from the client."""
        client.expire_in(None)
        await upstream.stream.send(early)
        upstream.sent += len(early)
        inward = Background(self._reactor, self._pump(upstream.stream, client, upstream))
        try:
            await self._pump(client, upstream.stream, upstream)
        finally:
            await inward.finished()

    async def _pump(self, source: Stream, target: Stream, counts: Upstream) -> None:
        outward = target is counts.stream
        try:
            while True:
                for _ in range(TURN_SPLICES):
                    moved = await self._move(source, target)
                    if not moved:
                        if not target.is_finished:  # or else both directions are over, and closing follows
                            target.socket.shutdown(socket.SHUT_WR)
                        source.is_finished = True
                        return
                    if outward:
                        counts.sent += moved
                    else:
                        counts.received += moved
                await self._reactor.pause()
        except BrokenPipeError:
            # The target stopped reading, but what it has already said must still arrive.
            return
        except OSError as error:
            if error.errno == errno.ECONNRESET:
                counts.error = RESET
                # Passed on as a reset, or what was cut short would look whole.
                for stream in (source, target):
                    with contextlib.suppress(OSError):
                        stream.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            source.close()
            target.close()

    async def _move(self, source: Stream, target: Stream) -> int:
        idle = self._idle_pipes
        while True:
            if source.is_drained:
                await source.readable()
            if not idle:
                idle.append(_new_pipe())
            try:
                moved = os.splice(source.fd, idle[-1][1], SPLICE_BYTES, None, None, _FLAGS)
                break
            except BlockingIOError:
                source.is_drained = True
        if not moved:
            return 0
        pipe, left = idle.pop(), moved
        # If the source's end has already come, ours can ride with the last bytes.
        flags = _FLAGS | os.SPLICE_F_MORE if source.has_ended == select.EPOLLRDHUP else _FLAGS
        try:
            while left:
                try:
                    left -= os.splice(pipe[0], target.fd, left, None, None, flags)
                    continue
                except BlockingIOError:
                    pass
                await target.writable()
        finally:
            if left or len(idle) >= MAX_IDLE_PIPES:  # bytes left behind must not reach another tunnel
                os.close(pipe[0])
                os.close(pipe[1])
            else:
                idle.append(pipe)
        return moved


def _new_pipe() -> tuple[int, int]:
    pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    with contextlib.suppress(PermissionError):  # past this user's quota, the default size will do
        fcntl.fcntl(pipe[1], fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    return pipe
