"""Typed messages, with descriptors, between the daemon and one of its processes."""

import json
import os
import select
import socket
from collections.abc import Sequence
from typing import Any

import msgspec

MAX_MESSAGE_BYTES = 64 << 20
MAX_DESCRIPTORS = 128
HEADER_BYTES = 4


class Message(msgspec.Struct, tag=True, frozen=True):
    pass


class Ready(Message, frozen=True):
    pass


class Failed(Message, frozen=True):
    reason: str


def encode(value: object) -> bytes:
    """The standard library's JSON, unlike msgspec's, can carry file names that are not UTF-8."""
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()


def decode(data: bytes | bytearray, expected: Any) -> Any:
    return msgspec.convert(json.loads(data), expected, str_keys=True)


def compile_messages() -> None:
    """msgspec reads a type's annotations at its first use, which would be in each child."""
    for kind in Message.__subclasses__():
        msgspec.json.Decoder(kind)


def frame(message: Message) -> bytes:
    body = encode(message)
    return len(body).to_bytes(HEADER_BYTES) + body


def receive_header(sock: socket.socket) -> tuple[int, list[int]]:
    """The size of the next message, and the descriptors that came with it."""
    try:
        header, fds, _, _ = socket.recv_fds(sock, HEADER_BYTES, MAX_DESCRIPTORS)
    except ConnectionResetError:
        raise EOFError from None
    for fd in fds:
        os.set_inheritable(fd, False)
    if len(header) < HEADER_BYTES or int.from_bytes(header) > MAX_MESSAGE_BYTES:
        for fd in fds:
            os.close(fd)
        raise EOFError
    return int.from_bytes(header), fds


class Channel:
    """The child's end. It blocks, and raises EOFError once the daemon has let go."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        data = frame(message)
        if rest := data[socket.send_fds(self._socket, [data], fds) :]:
            self._socket.sendall(rest)

    def closes_within(self, seconds: float) -> bool:
        """For a child that expects no more messages."""
        return bool(select.select([self._socket], [], [], seconds)[0])

    def wait_until_closed(self) -> None:
        watch = select.poll()
        watch.register(self._socket, select.POLLHUP)
        watch.poll()

    def receive(self, expected: Any) -> tuple[Any, list[int]]:
        size, fds = receive_header(self._socket)
        body = b""
        while len(body) < size:
            if not (more := self._socket.recv(size - len(body), socket.MSG_WAITALL)):
                raise EOFError
            body += more
        return decode(body, expected), fds
