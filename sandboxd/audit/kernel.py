"""The kernel's interfaces for watching a jail: seccomp's notifications, fanotify, inotify, and a process's memory."""

import ctypes
import errno
import fcntl
import os
import select
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from sandboxd.linux import checked, libc

_FAN_EVENT = struct.Struct("8xQii")
_IN_OPEN, _IN_ONESHOT = 0x20, 0x80000000
_IN_EVENT = struct.Struct("iI8x")

_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTICE, _ANSWER = struct.Struct("QI4xiI8x3Q24x"), struct.Struct("QqiI")
_CONTINUE = 1
_PAGE = 4096
_FEW_WATCHES = 64


class Notice(NamedTuple):
    """A system call that waits for an answer."""

    id: int
    pid: int
    number: int
    architecture: int
    first: int
    second: int
    third: int


class Listener:
    """It does not ask for synchronous wake-ups, which would draw a parallel build onto one CPU."""

    def __init__(self, fd: int) -> None:
        self.fd = self._kernels = fd  # the first is readable when a call waits

    def receive(self) -> Notice | None:
        """None if its process has gone."""
        try:
            return Notice(*_NOTICE.unpack(self._take() if self.fd == self._kernels else os.read(self.fd, _NOTICE.size)))
        except FileNotFoundError:
            return None

    def relay(self) -> Callable[[], None]:
        """From now on, calls come only through threads that run what this returns."""
        self.fd, passed_on = os.pipe()

        def until_the_jail_ends() -> None:
            (ending := select.poll()).register(self._kernels, select.POLLHUP)
            while True:
                try:
                    os.write(passed_on, self._take())
                except (FileNotFoundError, InterruptedError):
                    if any(happened & select.POLLHUP for _, happened in ending.poll(0)):
                        return

        return until_the_jail_ends

    def _take(self) -> bytes:
        return fcntl.ioctl(self._kernels, _RECEIVE, bytes(_NOTICE.size))

    def answer(self, notice: Notice, error: int) -> bool:
        """With no error, the call goes ahead. False if its process has gone."""
        return self.conclude(notice.id, error, 0 if error else _CONTINUE)

    def conclude(self, call: int, error: int, flags: int = 0) -> bool:
        """With no error, the call returns 0 without being made."""
        try:
            fcntl.ioctl(self._kernels, _SEND, _ANSWER.pack(call, 0, -error, flags))
        except FileNotFoundError:
            return False
        return True


class Memory:
    """Another process's, a page at a time: a program's arguments mostly lie together."""

    _buffer = ctypes.create_string_buffer(_PAGE)
    _here = struct.pack("PN", ctypes.addressof(_buffer), _PAGE)

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._pages: dict[int, bytes] = {}

    def _page(self, number: int) -> bytes:
        if not (page := self._pages.get(number)):
            if libc.process_vm_readv(self._pid, self._here, 1, struct.pack("PN", number * _PAGE, _PAGE), 1, 0) != _PAGE:
                raise OSError(errno.EFAULT, "its memory cannot be read")
            page = self._pages[number] = self._buffer.raw
        return page

    def text(self, address: int, limit: int) -> bytes:
        """It may pass the limit by a page."""
        number, at = divmod(address, _PAGE)
        text = b""
        while (end := (page := self._page(number)).find(0, at)) < 0:
            text, number, at = text + page[at:], number + 1, 0
            if len(text) > limit:
                return text
        return text + page[at:end]

    def pointers(self, address: int) -> Iterator[int]:
        while address:
            number, at = divmod(address, _PAGE)
            pages = self._page(number) if at <= _PAGE - 8 else self._page(number) + self._page(number + 1)
            if not (pointer := struct.unpack_from("P", pages, at)[0]):
                return
            yield pointer
            address += 8


def fanotify_events(fanotify: int) -> list[tuple[int, int, int]]:
    """The next few: each one's kind, open file and process."""
    try:
        return [*_FAN_EVENT.iter_unpack(os.read(fanotify, 128 * _FAN_EVENT.size))]
    except OSError:  # none waits, or the kernel cannot open anew the file of a process that has ended
        return []


class OpenWatches:
    """inotify. Unlike fanotify, it tells of a file that has since gone, but not who opened it."""

    def __init__(self) -> None:
        self._fd = checked(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), "start inotify")
        self._sweep_at = _FEW_WATCHES
        self._paths: dict[int, str] = {}
        self._opened: list[str] = []

    def add(self, path: str) -> None:
        if (number := libc.inotify_add_watch(self._fd, path.encode(), ctypes.c_uint32(_IN_OPEN | _IN_ONESHOT))) >= 0:
            self._paths[number] = path
        if len(self._paths) > self._sweep_at:
            gone = [number for number, path in self._paths.items() if not os.access(path, os.F_OK)]
            self._opened = self.opened()
            for number in gone:
                libc.inotify_rm_watch(self._fd, number)
                del self._paths[number]
            self._sweep_at = 2 * len(self._paths) + _FEW_WATCHES

    def opened(self) -> list[str]:
        opened, self._opened = self._opened, []
        with suppress(BlockingIOError):
            while True:
                events = _IN_EVENT.iter_unpack(os.read(self._fd, 1 << 16))
                opened += (path for number, kind in events if kind & _IN_OPEN and (path := self._paths.get(number)))
        return opened
